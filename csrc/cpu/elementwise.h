// Activations and max pooling.
#pragma once

#include "team.h"
// After team.h, which defines Real.
#include "../moments.h"

namespace vp {
namespace {

template <bool backward>
VP_INLINE void activate_range(const ActivationProblem p, Activation activation, Range range) {
  const auto lanes_at = [&](Index i, Index left) __attribute__((always_inline)) {
    const Gaussian x = {load(floats(p.mean) + i, left), load(p.var + i, left)};
    if (!backward) return activate(activation, x);
    return activate_backward(activation, x, {load(floats(p.grad_mean) + i, left), load(p.grad_var + i, left)});
  };
  const auto write = [&](Index i, Gaussian y, Index left) __attribute__((always_inline)) {
    store(floats(p.out_mean) + i, y.mean, left);
    store(p.out_var + i, y.var, left);
  };
  Index i = range.begin;
  // The ReLU is one long chain of dependent operations; several at once keep the units busy.
  if (activation.function == Function::relu)
    for (; i + 3 * kLanes <= range.end; i += 3 * kLanes) {
      Gaussian y[3];
      VP_UNROLL
      for (int j = 0; j < 3; ++j) y[j] = lanes_at(i + j * kLanes, kLanes);
      VP_UNROLL
      for (int j = 0; j < 3; ++j) write(i + j * kLanes, y[j], kLanes);
    }
  for (; i < range.end; i += kLanes) write(i, lanes_at(i, range.end - i), range.end - i);
}

template <bool backward>
void activate_range(const ActivationProblem& p, Range range) {
  const bool exact_relu = p.activation.function == Function::relu && p.activation.approx != Approx::taylor;
  if (exact_relu) activate_range<backward>(p, {Function::relu, Approx::exact, 0.f}, range);
  else activate_range<backward>(p, p.activation, range);
}

void activation(const ActivationProblem& p, const Placement& placement) {
  run_team(placement, 32. * p.size, [&](Team team) {
    const Range range = team.share(p.size, 16);
    p.grad_mean ? activate_range<true>(p, range) : activate_range<false>(p, range);
  });
}

// Gathers each tap of a block of windows into a row, then folds the rows with whole vectors.
void max_pool(const MaxPoolProblem& p, const Placement& placement) {
  constexpr Index kBlock = 256;
  run_team(placement, 32. * p.maps * p.outputs * p.taps, [&](Team team) {
    alignas(64) float tap_mean[kBlock] = {}, tap_var[kBlock] = {};
    const Index blocks = blocks_of(p.outputs, kBlock);
    const Range range = team.share(p.maps * blocks);
    for (Index task = range.begin; task < range.end; ++task) {
      const Index map = task / blocks, first = task % blocks * kBlock, count = smaller(kBlock, p.outputs - first);
      const float *mean = p.mean + map * p.inputs, *var = p.var + map * p.inputs;
      float *out_mean = p.out_mean + map * p.outputs + first, *out_var = p.out_var + map * p.outputs + first;
      for (Index tap = 0; tap < p.taps; ++tap) {
        const Index* positions = p.windows + tap * p.outputs + first;
        for (Index i = 0; i < count; ++i) {
          const Index at = positions[i];
          if (__builtin_expect(at < 0, 0)) tap_mean[i] = -1e38f, tap_var[i] = 0.f;
          else tap_mean[i] = mean[at], tap_var[i] = var[at];
        }
        for (Index i = 0; i < count; i += kLanes) {
          Gaussian best = {load(tap_mean + i), checked_variance(load(tap_var + i))};
          if (tap > 0) best = larger({load(out_mean + i, count - i), load(out_var + i, count - i)}, best);
          store(out_mean + i, best.mean, count - i);
          store(out_var + i, best.var, count - i);
        }
      }
    }
  });
}

}  // namespace
}  // namespace vp
