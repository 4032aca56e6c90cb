// The six products of the affine map's backward pass in one sweep over W, for a few rows.
#pragma once

#include "team.h"

namespace vp {
namespace {

// Threads share out the columns, so no two of them add to one element of to_operands.
void products_backward(const ProductsBackwardProblem& problem, const Placement& placement) {
  run_team(placement, 6. * problem.rows * problem.inputs * problem.outputs, [&](Team team) {
    const ProductsBackwardProblem p = problem;
    const Range columns = team.share(p.inputs, 16);
    const Index in_plane = p.rows * p.inputs, out_plane = p.rows * p.outputs;
    for (Index n = 0; n < p.outputs; ++n)
      for (Index row = 0; row < p.rows; ++row) {
        const float* by = p.by_planes + row * p.outputs + n;
        const Real by_centre = splat(by[0]), by_square = splat(by[out_plane]), by_abs = splat(by[2 * out_plane]);
        for (Index k = columns.begin; k < columns.end; k += kLanes) {
          const Index left = columns.end - k, at = n * p.inputs + k;
          const float* x = p.operands + row * p.inputs + k;
          float* to_x = p.to_operands + row * p.inputs + k;
          const Real w = load(p.weight + at, left), through_abs = by_abs * load(x + 2 * in_plane, left);
          const Real to_w = by_centre * load(x, left) + 2.f * w * by_square * load(x + in_plane, left) +
                            (w > 0.f ? through_abs : w < 0.f ? -through_abs : Real{});
          store(p.to_weight + at, row ? load(p.to_weight + at, left) + to_w : to_w, left);
          store(to_x, load(to_x, left) + by_centre * w, left);
          store(to_x + in_plane, load(to_x + in_plane, left) + by_square * w * w, left);
          store(to_x + 2 * in_plane, load(to_x + 2 * in_plane, left) + by_abs * magnitude(w), left);
        }
      }
  });
}

}  // namespace
}  // namespace vp
