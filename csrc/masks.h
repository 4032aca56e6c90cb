// Counter-based dropout masks, for host and device. vpkernels/_formulas/masks.py defines them.
#pragma once

#include "problems.h"

namespace vp {
namespace {

VP_INLINE std::uint32_t mixed(std::uint32_t x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

VP_INLINE std::uint32_t element_bits(Index i, std::uint32_t key) {
  return mixed(std::uint32_t(i) ^ key) + std::uint32_t(i >> 32);
}

VP_INLINE std::uint32_t sample_bits(Index counter, std::uint32_t key) { return mixed(key + mixed(counter)); }

VP_INLINE float uniform(std::uint32_t element, std::uint32_t sample) {
  return float(std::int32_t(mixed(element + sample) >> 8)) * (1.f / 16777216);
}

VP_INLINE float drops_in_group(std::uint32_t element, std::uint32_t sample, float share) {
  return float(std::int32_t(share + uniform(element, sample)));
}

VP_INLINE bool is_dropped(std::uint32_t element, std::uint32_t sample, float samples_left, float& drops_left) {
  const bool dropped = uniform(element, sample) * samples_left < drops_left;
  drops_left -= dropped ? 1.f : 0.f;
  return dropped;
}

}  // namespace
}  // namespace vp
