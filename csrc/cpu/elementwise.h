// Activations and max pooling.
#pragma once

#include "team.h"
// After team.h, which defines Real.
#include "../moments.h"

namespace vp {
namespace {

// The ReLU is one chain of about 100 cycles, too long for the processor to overlap with the next
// vectors'. Here each turn of the loop advances four vectors by one stage each. Returns where it stopped.
Index relu_pipelined(const ActivationProblem p, Range range) {
  constexpr Index kRing = 16, kLag = 4;
  const Index count = (range.end - range.begin) / kLanes;
  Real stds[kRing], distances[kRing], excesses[kRing], ratios[kRing];
  const float *mean = floats(p.mean) + range.begin, *var = p.var + range.begin;
  const auto turn = [&](Index i, bool is_full) __attribute__((always_inline)) {
    const auto holds = [&](Index j) { return is_full || (0 <= j && j < count); };
    if (const Index j = i; holds(j)) {
      const Real s = stds[j & (kRing - 1)] = root(load(var + j * kLanes));
      distances[j & (kRing - 1)] = relu_distance(load(mean + j * kLanes), s);
    }
    if (const Index j = i - kLag, at = j & (kRing - 1); holds(j))
      excesses[at] = relu_log_excess(distances[at]), ratios[at] = relu_tail_ratio(distances[at]);
    if (const Index j = i - 2 * kLag, at = j & (kRing - 1); holds(j)) excesses[at] = power_of_two(excesses[at]);
    if (const Index j = i - 3 * kLag, at = j & (kRing - 1); holds(j)) {
      const Gaussian x = {load(mean + j * kLanes), load(var + j * kLanes)};
      const Gaussian y = relu_assemble(x, stds[at], distances[at], excesses[at], ratios[at]);
      store(floats(p.out_mean) + range.begin + j * kLanes, y.mean);
      store(p.out_var + range.begin + j * kLanes, y.var);
    }
  };
  Index i = 0;
  for (; i < 3 * kLag; ++i) turn(i, false);
  for (; i < count; ++i) turn(i, true);
  for (; i < count + 3 * kLag; ++i) turn(i, false);
  return range.begin + count * kLanes;
}

template <bool backward>
VP_INLINE void activate_range(const ActivationProblem p, Activation activation, Range range) {
  for (Index i = range.begin; i < range.end; i += kLanes) {
    const Index left = range.end - i;
    const Gaussian x = {load(floats(p.mean) + i, left), load(p.var + i, left)};
    const Gaussian y =
        backward ? activate_backward(activation, x, {load(floats(p.grad_mean) + i, left), load(p.grad_var + i, left)})
                 : activate<true>(activation, x);
    store(floats(p.out_mean) + i, y.mean, left);
    store(p.out_var + i, y.var, left);
  }
}

template <bool backward>
void activate_range(const ActivationProblem& p, Range range) {
  // Each gets a loop of its own, so that the choice is made when compiling.
  const auto [function, approx, scale] = p.activation;
  if (function == Function::gelu) return activate_range<backward>(p, {Function::gelu}, range);
  if (function == Function::silu) return activate_range<backward>(p, {Function::silu}, range);
  if (function == Function::sigmoid) return activate_range<backward>(p, {Function::sigmoid, approx, scale}, range);
  if (function == Function::tanh) return activate_range<backward>(p, {Function::tanh, approx, scale}, range);
  if (function != Function::relu) return activate_range<backward>(p, {Function::identity}, range);
  if (approx == Approx::taylor) return activate_range<backward>(p, {Function::relu, Approx::taylor}, range);
  if (!backward) range.begin = relu_pipelined(p, range);
  activate_range<backward>(p, {Function::relu, Approx::exact, 0.f}, range);
}

void activation(const ActivationProblem& p, const Placement& placement) {
  run_team(placement, 32. * p.size, [&](Team team) {
    const Range range = team.share(p.size, 16);
    p.grad_mean ? activate_range<true>(p, range) : activate_range<false>(p, range);
  });
}

// Vectors run along the channels, which are last.
void max_pool_channels(const MaxPoolProblem& p, Range windows) {
  for (Index window = windows.begin; window < windows.end; ++window)
    for (Index tap = 0; tap < p.taps; ++tap) {
      const Index position = p.windows[tap * p.outputs + window % p.outputs];
      const Index from = (window / p.outputs * p.inputs + position) * p.channels, to = window * p.channels;
      for (Index i = 0; i < p.channels; i += kLanes) {
        const Index left = p.channels - i;
        Gaussian best = {splat(-1e38f), Real{}};
        if (position >= 0) best = {load(floats(p.mean) + from + i, left), checked_variance(load(p.var + from + i, left))};
        if (tap > 0) best = larger({load(floats(p.out_mean) + to + i, left), load(p.out_var + to + i, left)}, best);
        store(floats(p.out_mean) + to + i, best.mean, left);
        store(p.out_var + to + i, best.var, left);
      }
    }
}

// Gathers each tap of a block of windows into a row, then folds the rows with whole vectors.
void max_pool(const MaxPoolProblem& p, const Placement& placement) {
  constexpr Index kBlock = 256;
  run_team(placement, 32. * p.maps * p.outputs * p.channels * p.taps, [&](Team team) {
    if (p.channels != 1) return max_pool_channels(p, team.share(p.maps * p.outputs));
    alignas(64) float tap_mean[kBlock] = {}, tap_var[kBlock] = {};
    const Index blocks = blocks_of(p.outputs, kBlock);
    const Range range = team.share(p.maps * blocks);
    for (Index task = range.begin; task < range.end; ++task) {
      const Index map = task / blocks, first = task % blocks * kBlock, count = smaller(kBlock, p.outputs - first);
      const float *mean = floats(p.mean) + map * p.inputs, *var = p.var + map * p.inputs;
      float *out_mean = floats(p.out_mean) + map * p.outputs + first, *out_var = p.out_var + map * p.outputs + first;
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
