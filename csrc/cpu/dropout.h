// Dropout for a range of samples. The inner loops are left to the compiler to vectorise.
#pragma once

#include "team.h"
// After team.h, which defines VP_INLINE.
#include "../masks.h"

namespace vp {
namespace {

void dropout(const DropoutProblem& problem, const Placement& placement) {
  constexpr Index kBlock = 1024;
  run_team(placement, 8. * problem.size * problem.samples, [&](Team team) {
    const DropoutProblem p = problem;
    const float scale = 1 / (1 - p.p), share = p.p * p.strata;
    alignas(64) std::uint32_t elements[kBlock];
    alignas(64) float left[kBlock];
    const Range range = team.share(p.size, kBlock);
    for (Index start = range.begin; start < range.end; start += kBlock) {
      const int count = smaller(kBlock, range.end - start);
      const std::uint32_t low = start, high = start >> 32;  // a block never straddles 2³²
      for (int i = 0; i < count; ++i) elements[i] = mixed((low + i) ^ p.key) + high;
      for (Index sample = p.first - p.first % p.strata; sample < p.first + p.samples; ++sample) {
        const std::uint32_t bits = sample_bits(2 * sample, p.key), group_bits = sample_bits(2 * sample + 1, p.key);
        const float samples_left = p.strata - sample % p.strata;
        if (sample % p.strata == 0)
          for (int i = 0; i < count; ++i) left[i] = drops_in_group(elements[i], group_bits, share);
        if (sample < p.first) {
          for (int i = 0; i < count; ++i) is_dropped(elements[i], bits, samples_left, left[i]);
          continue;
        }
        const float* __restrict x = floats(p.x) + (sample - p.first) % p.sources * p.size + start;
        float* __restrict out = floats(p.out) + (sample - p.first) * p.size + start;
        for (int i = 0; i < count; ++i) out[i] = x[i] * (is_dropped(elements[i], bits, samples_left, left[i]) ? 0.f : scale);
      }
    }
  });
}

}  // namespace
}  // namespace vp
