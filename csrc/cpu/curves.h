// The loops around the activations of ../curves.h.
#pragma once

#include "team.h"
// After team.h, which defines Real.
#include "../curves.h"

namespace vp {
namespace {

// Two vectors of a piecewise polynomial, without a branch between them, so that their chains of
// operations overlap. Returns false, having done nothing, where they need the rule for a wide input.
template <Shape shape>
VP_INLINE bool two_vectors(const CurveProblem& p, Index i, Real slope) {
  const Gaussian a = {load(floats(p.mean) + i), load(p.var + i)};
  const Gaussian b = {load(floats(p.mean) + i + kLanes), load(p.var + i + kLanes)};
  const float limit = wide_variance(shape == Shape::clamp ? p.curve.second - p.curve.first : 6.f);
  if (shape != Shape::leaky_relu && any((a.var > limit) | (b.var > limit))) return false;
  const Curve curve = {shape, p.curve.first, p.curve.second};
  const Response first = respond<false>(curve, a, slope), second = respond<false>(curve, b, slope);
  store(floats(p.out_mean) + i, first.mean), store(floats(p.out_mean) + i + kLanes, second.mean);
  store(p.out_var + i, first.var), store(p.out_var + i + kLanes, second.var);
  return true;
}

// Each shape and direction gets a loop of its own, so that both are chosen when compiling.
template <Shape shape, bool backward>
__attribute__((flatten)) void curve_range(const CurveProblem p, Range range) {
  const Curve curve = {shape, p.curve.first, p.curve.second};
  const bool has_slopes = shape == Shape::leaky_relu && p.slopes;
  // Within a run the slope is one number, or follows the channels.
  const Index run = !has_slopes ? p.size : p.positions > 1 ? p.positions : p.channels;
  for (Index begin = range.begin, end; begin < range.end; begin = end) {
    end = smaller((begin / run + 1) * run, range.end);
    const float* slopes = has_slopes ? p.slopes + begin / p.positions % p.channels : &curve.first;
    for (Index i = begin; i < end; i += kLanes) {
      const Index left = end - i;
      const Real slope = has_slopes && p.positions == 1 ? load(slopes + (i - begin), left) : splat(*slopes);
      const bool in_pairs = !backward && shape <= Shape::hardswish && !(has_slopes && p.positions == 1);
      if (in_pairs && left >= 2 * kLanes && two_vectors<shape>(p, i, slope)) {
        i += kLanes;
        continue;
      }
      const Gaussian x = {load(floats(p.mean) + i, left), load(p.var + i, left)};
      const Response r = respond(curve, x, slope);
      Gaussian y = {r.mean, r.var};
      if (backward) {
        const Gaussian grad = {load(floats(p.grad_mean) + i, left), load(p.grad_var + i, left)};
        y = pull_back(r, grad);
        if (has_slopes && p.to_slopes) {
          const Gaussian by_slope = leaky_relu_by_slope(x.mean, x.var, slope);
          store(p.to_slopes + i, grad.mean * by_slope.mean + grad.var * by_slope.var, left);
        }
      }
      store(floats(p.out_mean) + i, y.mean, left);
      store(p.out_var + i, y.var, left);
    }
  }
}

template <bool backward>
void curve_range(const CurveProblem& p, Range range) {
  switch (p.curve.shape) {
    case Shape::leaky_relu: return curve_range<Shape::leaky_relu, backward>(p, range);
    case Shape::clamp: return curve_range<Shape::clamp, backward>(p, range);
    case Shape::hardsigmoid: return curve_range<Shape::hardsigmoid, backward>(p, range);
    case Shape::hardswish: return curve_range<Shape::hardswish, backward>(p, range);
    case Shape::elu: return curve_range<Shape::elu, backward>(p, range);
    case Shape::softplus: return curve_range<Shape::softplus, backward>(p, range);
  }
}

void curve(const CurveProblem& p, const Placement& placement) {
  run_team(placement, 32. * p.size, [&](Team team) {
    const Range range = team.share(p.size, 16);
    p.grad_mean ? curve_range<true>(p, range) : curve_range<false>(p, range);
  });
}

}  // namespace
}  // namespace vp
