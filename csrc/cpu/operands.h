// The input's side of an affine map's products.
#pragma once

#include "elementwise.h"

namespace vp {
namespace {

// What the weights multiply, after dropout. Rows are zero-padded to `stride`.
struct Operands {
  enum { mean, var, std, second, count };  // m, (1 − ρ) v, √v, m² + v
  float* data;
  Index stride;

  // The extra cache line keeps rows of a power-of-two length out of each other's cache sets.
  static Index stride_for(Index inputs) { return 16 * (blocks_of(inputs, 16) + 1); }
  static Index floats_for(Index rows, Index inputs) { return count * rows * stride_for(inputs); }
  float* at(Index row, int operand) const { return data + (row * count + operand) * stride; }
};

inline bool is_uncertain(const AffineProblem& p) { return p.var || p.dropout > 0.f; }
inline bool is_correlated(const AffineProblem& p) { return is_uncertain(p) && p.rho > 0.f; }

inline bool is_used(const AffineProblem& p, int operand) {
  const bool used[Operands::count] = {true, is_uncertain(p), is_correlated(p), p.weight_var != nullptr};
  return used[operand];
}

// Writes the operands of `count` inputs, from the offset `from` of the problem's arrays, to a row of x.
// A negative offset stands for zeros. Up to a vector of zeros follows.
VP_INLINE void prepare_operands(const AffineProblem& p, Index from, Index count, float* row, Index stride) {
  for (Index k = 0; k < count; k += kLanes) {
    const Real m = from < 0 ? Real{} : load(floats(p.mean) + from + k, count - k);
    const Real given = from < 0 || !p.var ? Real{} : load(p.var + from + k, count - k);
    const Real v = dropout_variance(m, given, p.dropout);
    store(row + Operands::mean * stride + k, m);
    if (is_uncertain(p)) store(row + Operands::var * stride + k, (1.f - p.rho) * v);
    if (is_correlated(p)) store(row + Operands::std * stride + k, root(v));
    if (p.weight_var) store(row + Operands::second * stride + k, m * m + v);
  }
}

// The rows of a linear layer's input.
struct DenseRows {
  void operator()(const AffineProblem p, Index row, float* to, Index stride) const {
    prepare_operands(p, row * p.inputs, p.inputs, to, stride);
  }
};

// The rows of a convolution: for each output position, the channels under each tap of its window.
struct WindowRows {
  const ConvolutionProblem& convolution;

  void operator()(const AffineProblem p, Index row, float* to, Index stride) const {
    const ConvolutionProblem& c = convolution;
    const Index channels = p.inputs / c.taps, image = row / c.out_positions;
    const Index* window = c.windows + row % c.out_positions;
    for (Index tap = 0; tap < c.taps; ++tap, window += c.out_positions) {
      const Index from = *window < 0 ? -1 : (image * c.in_positions + *window) * channels;
      prepare_operands(p, from, channels, to + tap * channels, stride);
    }
    for (int operand = 0; operand < Operands::count; ++operand)
      if (is_used(p, operand)) store(to + operand * stride + p.inputs, Real{});
  }
};

}  // namespace
}  // namespace vp
