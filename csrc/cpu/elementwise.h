// The loops around the activations of ../moments.h.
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

#if defined(__AVX512F__) && VP_LANES == 16
// Sigmoid, tanh and SiLU have one rule for narrow inputs and one for wide ones, and a vector with both
// kinds pays for both. So each block is sorted by kind. Returns where it stopped.
Index activate_sorted(const ActivationProblem p, float wide_variance, Range range) {
  constexpr Index kVectors = 32, kBlock = kVectors * kLanes;
  alignas(64) float means[2 * kBlock], vars[2 * kBlock];  // the narrow from 0, and the wide from kBlock
  const ActivationProblem sorted = {0, p.activation, means, vars, nullptr, nullptr, means, vars};
  for (; range.begin + kBlock <= range.end; range.begin += kBlock) {
    __mmask16 is_wide[kVectors], in_any = 0, in_all = 0xffff;
    for (Index j = 0; j < kVectors; ++j) {
      is_wide[j] = _mm512_cmp_ps_mask(load(p.var + range.begin + j * kLanes), splat(wide_variance), _CMP_GE_OQ);
      in_any |= is_wide[j], in_all &= is_wide[j];
    }
    if (in_any == 0 || in_all == 0xffff) {
      activate_range<false>(p, {range.begin, range.begin + kBlock});
      continue;
    }
    const auto each_vector = [&](auto body) VP_INLINED {
      Index narrow = 0, wide = kBlock;
      for (Index j = 0; j < kVectors; ++j) {
        body(range.begin + j * kLanes, is_wide[j], narrow, wide);
        wide += __builtin_popcount(is_wide[j]), narrow += kLanes - __builtin_popcount(is_wide[j]);
      }
      return Range{narrow, wide};
    };
    const Range ends = each_vector([&](Index i, __mmask16 mask, Index narrow, Index wide) VP_INLINED {
      const Real m = load(floats(p.mean) + i), v = load(p.var + i);
      store(means + narrow, _mm512_maskz_compress_ps(~mask, m)), store(means + wide, _mm512_maskz_compress_ps(mask, m));
      store(vars + narrow, _mm512_maskz_compress_ps(~mask, v)), store(vars + wide, _mm512_maskz_compress_ps(mask, v));
    });
    activate_range<false>(sorted, {0, ends.begin});
    activate_range<false>(sorted, {kBlock, ends.end});
    each_vector([&](Index i, __mmask16 mask, Index narrow, Index wide) VP_INLINED {
      const auto merged = [&](const float* from) VP_INLINED {
        return _mm512_mask_expand_ps(_mm512_maskz_expand_ps(~mask, load(from + narrow)), mask, load(from + wide));
      };
      store(floats(p.out_mean) + i, merged(means)), store(p.out_var + i, merged(vars));
    });
  }
  return range.begin;
}
#else
Index activate_sorted(const ActivationProblem&, float, Range range) { return range.begin; }
#endif

void activation(const ActivationProblem& p, const Placement& placement) {
  const auto [function, approx, scale] = p.activation;
  const bool has_two_rules = approx == Approx::exact && function != Function::relu && function != Function::gelu;
  const float wide_variance = function == Function::tanh ? 0.25f : 1.f;
  run_team(placement, 32. * p.size, [&](Team team) {
    Range range = team.share(p.size, 16);
    if (has_two_rules && !p.grad_mean) range.begin = activate_sorted(p, wide_variance, range);
    p.grad_mean ? activate_range<true>(p, range) : activate_range<false>(p, range);
  });
}

}  // namespace
}  // namespace vp
