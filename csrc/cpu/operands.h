// The input's side of an affine map's products.
#pragma once

#include "elementwise.h"

namespace vp {
namespace {

// What the weights multiply, after dropout. Rows are zero-padded to `stride`.
struct Operands {
  enum { mean, var, std, second, count };  // m, (1 − ρ) v, √v, m² + v
  float* data;
  Index stride, first_row = 0;

  // The extra cache line keeps rows of a power-of-two length out of each other's cache sets.
  static Index stride_for(Index inputs) { return 16 * (blocks_of(inputs, 16) + 1); }
  static Index floats_for(Index rows, Index inputs) { return count * rows * stride_for(inputs); }
  float* at(Index row, int operand) const { return data + ((row - first_row) * count + operand) * stride; }
};

inline bool is_uncertain(const AffineProblem& p) { return p.var || p.dropout > 0.f; }
inline bool is_correlated(const AffineProblem& p) { return is_uncertain(p) && p.rho > 0.f; }

void prepare_operands(const AffineProblem p, Operands x, Range rows) {
  for (Index row = rows.begin; row < rows.end; ++row)
    for (Index k = 0; k < p.inputs; k += kLanes) {
      const Index at = row * p.inputs + k, left = p.inputs - k;
      const Real m = load(floats(p.mean) + at, left);
      const Real v = dropout_variance(m, p.var ? load(p.var + at, left) : Real{}, p.dropout);
      store(x.at(row, Operands::mean) + k, m);
      if (is_uncertain(p)) store(x.at(row, Operands::var) + k, (1.f - p.rho) * v);
      if (is_correlated(p)) store(x.at(row, Operands::std) + k, root(v));
      if (p.weight_var) store(x.at(row, Operands::second) + k, m * m + v);
    }
}

}  // namespace
}  // namespace vp
