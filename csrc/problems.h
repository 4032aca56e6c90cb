// What Python asks of a kernel; vpkernels/_backends/problems.py has the same structs, with shapes.
// Every array is contiguous and has been checked by the caller. `void` arrays hold the model's dtype,
// which on the CPU is always float32. A `stored_rho` is in device memory, and stands for `rho` unless null.
#pragma once

#include <cstdint>

// Whether the compiler and its assembler have heard of AVX-512's bfloat16 instructions.
#define VP_KNOWS_BFLOAT16 (__GNUC__ >= 11 || __clang_major__ >= 13)

namespace vp {

using Index = std::int64_t;

// The values match the enums in vpkernels/_options.py.
enum class Function { identity, relu, sigmoid, tanh, gelu, silu };  // the last two are always exact
enum class Shape { leaky_relu, clamp, hardsigmoid, hardswish, elu, softplus };
enum class Approx { exact, probit, taylor };
enum class Cell { lstm, gru, rnn_tanh, rnn_relu };
enum class Dtype { float32, bfloat16, float16 };

struct Activation {
  Function function;
  Approx approx;
  float probit_scale;
};

// An array whose dtype need not be the model's.
struct Array {
  void* data;
  Dtype dtype;
};

struct Placement {
  int threads;  // CPU only
  int device;   // the rest is CUDA only
  void* stream;
  Dtype dtype;
};

// Forward when `grad_mean` is null. Otherwise the outputs are the gradients of the inputs.
struct ActivationProblem {
  Index size;
  Activation activation;
  const void* mean;
  const float* var;
  const void* grad_mean;
  const float* grad_var;
  void* out_mean;
  float* out_var;
};

// An activation and its parameters: the leaky ReLU's slope, the clamp's bounds, the ELU's factors
// below and above 0, or the softplus's β.
struct Curve {
  Shape shape;
  float first, second;
};

// Forward or backward as an ActivationProblem is.
struct CurveProblem {
  Index size;
  Curve curve;
  Index channels, positions;  // if there are `slopes`, element i has that of channel i / positions % channels
  const void* mean;
  const float *var, *slopes;
  const void* grad_mean;
  const float* grad_var;
  void* out_mean;
  float* out_var;
  float* to_slopes;  // each element's part of the gradient by its slope; may be null
};

// An array as [rows][count][channels][positions], or as [rows][positions][count][channels].
// A group is all channels and positions of one row and one of the `count`.
struct Groups {
  Index rows, count, channels, positions;
  bool is_channels_last;
};

// Standardises each group. Forward or backward as an ActivationProblem is.
struct NormProblem {
  Groups groups;
  float eps;
  bool is_centred;  // false for the RMS norm
  bool is_rough;    // whether the variance takes the group's statistics as fixed
  Array mean;
  const float *var, *weight, *bias;  // the last two are [count][channels], and may be null
  Array grad_mean;
  const float* grad_var;
  Array out_mean;
  float* out_var;
  float* to_weight;  // each element's part of the gradient by its weight; may be null
};

// The softmax of each group, which has at least two values. The outputs are also the work area.
struct SoftmaxProblem {
  Groups groups;
  bool is_log;
  const float *mean, *var, *grad_mean, *grad_var;
  float *out_mean, *out_var;
};

// An affine map's result is three planes, which add up over the parts of a concatenated input:
//   centre = W m + b,  independent = (1 − ρ) W² v + Σ (m² + v) + v_b,  spread = |W| √v
// Its variance is independent + ρ spread².
struct AffineProblem {
  Index rows, inputs, outputs;
  float rho, dropout;
  Activation activation;
  const void* mean;
  const float* var;  // null: a certain input
  const void* weight;
  const void* bias;         // may be null
  const float* weight_var;  // may be null
  const float* bias_var;    // may be null
  float* planes;            // [3][rows][outputs], or null if they are not wanted
  void* out_mean;           // null if only the planes are wanted
  float* out_var;
  const float* stored_rho;
  bool bfloat16;  // whether the variance products round their operands
};

// An affine map whose row holds the channels under each tap of a window. Its `mean` and `var` are
// [images][in_positions][channels], and its `rows` count the output positions of all images.
struct ConvolutionProblem {
  AffineProblem affine;
  Index taps, in_positions, out_positions;
  const Index* windows;  // [taps][out_positions]: a position within an image, or −1 for padding
};

// What surrounds the vendor's products. `operands` fills x_operands with [(1 − ρ) v, m² + v, √v] and
// w_operands with [W², Σ, |W|], less the unused ones. They are bfloat16 for a half model, and for a
// float32 one if the problem says so. It then also gets what rounding took from √v, and |W| again.
// `finish` completes the problem from the products, whose unused planes are never read.
struct StagedProblem {
  AffineProblem affine;
  void *x_operands, *w_operands;
  Index columns;
  const float* parts;  // [3][rows][outputs]
};

// From the gradients of the moments, before any activation, to those wanted: the others are null.
// `spread` may be that of a wider input, of which this one is a part.
struct AffineBackwardProblem {
  Index rows, inputs, outputs;
  float rho, dropout;
  const float* stored_rho;
  const void* mean;
  const float* var;
  const void* weight;
  const float *grad_mean, *grad_var, *spread;
  void* to_mean;
  float* to_var;
  void *to_weight, *to_bias;
};

// The gradients of (W m, W² v, |W| s), given those of the three results.
struct ProductsBackwardProblem {
  Index rows, inputs, outputs;
  const float* weight;
  const float* operands;   // [3][rows][inputs]
  const float* by_planes;  // [3][rows][outputs]
  float* to_operands;      // starts at zero
  float* to_weight;
};

// Steps of one recurrent layer in one direction. Rows are packed: step t has batch_sizes[t] of them.
struct StepsProblem {
  Cell cell;
  Index steps, rows, batch, gates, hidden, width;  // width is that of h: hidden, or the projection's
  const Index* batch_sizes;                        // on the host
  bool reverse;
  float rho, projection_rho, dropout;
  const float* stored_rho;
  Activation gate;      // its function is ignored
  const float* planes;  // the input's part, [3][rows][gates]
  const void* weight;
  const void* bias;        // may be null
  const void* projection;  // may be null
  const void* h_mean;      // the state before the steps; only an LSTM has a c
  const float *h_var, *c_mean, *c_var;
  void* last_h_mean;
  float *last_h_var, *last_c_mean, *last_c_var;
  void* out_mean;
  float* out_var;
  float *out_c_mean, *out_c_var;  // an LSTM's c after each step; may be null
  bool bfloat16;
};

// One step, whose rows start at `offset` of the `total` packed rows. A null gradient is zero.
// `c` is what reaches the new state beside the gates: an LSTM's old c, or a GRU's old h.
struct CellBackwardProblem {
  Cell cell;
  Index rows, offset, total, hidden, gates;
  float rho;
  const float* stored_rho;
  Activation gate;
  const float *from_x, *from_h;  // planes, [3][total][gates]
  Array c_mean, grad_out_mean, grad_h_mean, grad_c_mean, to_c_mean;
  const float *c_var, *grad_out_var, *grad_h_var, *grad_c_var;
  float* to_gates;    // like from_x: the gradients of the gates' two moments, and the spread in them
  float* to_h_gates;  // the same for from_h; null but for a GRU, whose last gate keeps x and h apart
  float* to_c_var;
};

// The arrays of a pool are [maps][positions][channels].
struct Windows {
  Index maps, inputs, outputs, channels, taps;
  const Index* table;  // [taps][outputs]: a position within a map, or −1 for padding
};

struct MaxPoolProblem {
  Windows windows;
  const void* mean;
  const float* var;
  void* out_mean;
  float* out_var;
};

// A GPU cannot sum over overlapping windows in a fixed order. So there `to_mean` and `to_var` are
// float32 arrays of [maps][taps][outputs][channels], which the caller sums.
struct MaxPoolBackwardProblem {
  Windows windows;
  const void* mean;
  const float* var;
  const void* grad_mean;
  const float* grad_var;
  void* to_mean;
  float* to_var;
};

constexpr int kDirections = 8;

// out_var = gain ⊙ var + spread (directions √in_var)², along the middle axis of [rows][channels][positions].
struct ChannelsProblem {
  Index rows, inputs, outputs, positions;
  const float *in_var, *var, *gain;
  const float* directions;  // [kDirections][inputs]
  const float* spread;      // [outputs][kDirections]
  float* out_var;
};

// Masks for `samples` samples from `first` on; csrc/masks.h has the scheme.
struct DropoutProblem {
  Index size, sources, samples, first, strata;  // x has a row for each sample, or one for all
  std::uint32_t key;
  double p;
  const void* x;
  void* out;
};

template <class Problem>
using Kernel = void (*)(const Problem&, const Placement&);

struct Kernels {
  Kernel<ActivationProblem> activation;
  Kernel<CurveProblem> curve;
  Kernel<NormProblem> norm;
  Kernel<SoftmaxProblem> softmax;
  Kernel<AffineProblem> affine;
  Kernel<StepsProblem> steps;
  Kernel<CellBackwardProblem> cell_backward;
  Kernel<MaxPoolProblem> max_pool;
  Kernel<MaxPoolBackwardProblem> max_pool_backward;
  Kernel<DropoutProblem> dropout;
  Kernel<ChannelsProblem> channels;
  Kernel<ProductsBackwardProblem> products_backward;  // these three are CPU only
  Kernel<AffineProblem> panels;
  Kernel<ConvolutionProblem> convolution;
  Kernel<AffineBackwardProblem> affine_backward;  // the rest is CUDA only
  Kernel<StagedProblem> operands, finish;
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bfloat16_kernels, cuda_kernels;

}  // namespace vp
