// What Python asks of a kernel. Every array is contiguous and has been checked by the caller.
// `void` arrays hold the model's dtype, which on the CPU is always float32.
#pragma once

#include <cstdint>

namespace vp {

using Index = std::int64_t;

// The values match the enums in vpkernels/_options.py.
enum class Function { identity, relu, sigmoid, tanh };
enum class Approx { exact, probit, taylor };
enum class Cell { lstm, gru, rnn_tanh, rnn_relu };
enum class Dtype { float32, bfloat16, float16 };

struct Activation {
  Function function;
  Approx approx;
  float probit_scale;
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
};

// The gradients of (W m, W² v, |W| s), given those of the three results.
struct AffineBackwardProblem {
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
  Index steps, rows, hidden, width;  // width is that of h: hidden, or the projection's
  const Index* batch_sizes;          // on the host
  bool reverse;
  float rho, projection_rho, dropout;
  Activation gate;      // its function is ignored
  const float* planes;  // the input's part, [3][rows][gates · hidden]
  const void* weight;
  const void* bias;        // may be null
  const void* projection;  // may be null
  const void* first_mean;  // h before the first step; CUDA only, where h cannot be updated in place
  const float* first_var;
  void* h_mean;  // the state, updated in place
  float* h_var;
  float* c_mean;
  float* c_var;
  void* out_mean;
  float* out_var;
};

struct MaxPoolProblem {
  Index maps, inputs, outputs, taps;
  const Index* windows;  // [taps][outputs]: a position within a map, or −1 for padding
  const float* mean;
  const float* var;
  float* out_mean;
  float* out_var;
};

struct Kernels {
  void (*activation)(const ActivationProblem&, const Placement&);
  void (*affine)(const AffineProblem&, const Placement&);
  void (*steps)(const StepsProblem&, const Placement&);
  void (*max_pool)(const MaxPoolProblem&, const Placement&);                // CPU only
  void (*affine_backward)(const AffineBackwardProblem&, const Placement&);  // CPU only
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, cuda_kernels;

}  // namespace vp
