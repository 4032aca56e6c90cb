// Variance products on pairs of bfloat16 operands, summed in float32.
//
// Rounding an operand errs by at most 2⁻⁸, so W² v errs by at most 0.78%, which is 0.39% in the std.
// The spread |W| s can err by 0.78% in the std, but only if all of its terms round the same way. So it
// takes bfloat16 only while ρ is small enough that it weighs little unless it has many terms, and each
// input's |W| and s are scaled apart by a factor of their own, so that equal terms round differently.
#pragma once

#include "lanes.h"

namespace vp {
namespace {

constexpr float kMostBfloat16Rho = 0.25f;

typedef unsigned Words __attribute__((vector_size(sizeof(Real))));
typedef unsigned short HalfWords __attribute__((vector_size(sizeof(Real) / 2)));

// The nearest bfloat16, in the high half of each lane. Infinity and NaN are cut off, which keeps them.
VP_INLINE Words rounded(Real x) { return ((Words)x + ((Words)(x < 3.39e38f) & 0x8000)) & 0xffff0000; }

VP_INLINE Real paired(Real first, Real second) { return (Real)(rounded(first) >> 16 | rounded(second)); }

// sums + a₀ b₀ + a₁ b₁, for the pair in each lane.
VP_INLINE Real add_pair_products(Real sums, Real a, Real b) {
#if defined(VP_BFLOAT16_INSTRUCTION) && VP_KNOWS_BFLOAT16
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else  // Too slow for use. It does what the instruction does, so that any processor can test the rest.
  const auto flushed = [](Real x) { return magnitude(x) < 1.17549435e-38f ? Real{} : x; };
  const auto half = [&](Real x, int shift) { return flushed((Real)((Words)x << shift & 0xffff0000)); };
  return flushed(flushed(sums + half(a, 0) * half(b, 0)) + half(a, 16) * half(b, 16));
#endif
}

// A factor in [1, 2) for each input, by Fibonacci hashing.
VP_INLINE Real dither(Words inputs) { return (Real)(inputs * 2654435769u >> 9 | 0x3f800000); }

// Rewrites a row of `count` floats, padded with zeros, as bfloat16 values of factor(k) · row[k].
template <class Factor>
VP_INLINE void narrow_row(float* row, Index count, Factor factor) {
  Words inputs;
  for (int i = 0; i < kLanes; ++i) inputs[i] = i;
  for (Index k = 0; k < count; k += kLanes, inputs += unsigned(kLanes)) {
    const HalfWords narrow = __builtin_convertvector(rounded(load(row + k) * factor(inputs)) >> 16, HalfWords);
    std::memcpy(row + k / 2, &narrow, sizeof narrow);
  }
}

// A power of two that lifts a row of tiny variances, since the instruction flushes subnormals to zero.
inline float lift_for(const float* row, Index count) {
  Real largest = {};
  for (Index k = 0; k < count; k += kLanes) largest = load(row + k) > largest ? load(row + k) : largest;
  return any(largest > 0x1p-40f) ? 1.f : 0x1p64f;
}

}  // namespace
}  // namespace vp
