// `Real` as a SIMD vector of VP_LANES floats, with the primitives that moments.h needs.
//
// The CPU kernels are compiled once per instruction set. Everything in them has internal linkage
// and uses no standard-library template, so the linker cannot mix code from two of those builds.
#pragma once

#include <cstring>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "../problems.h"

#define VP_INLINED __attribute__((always_inline))  // for a lambda
#define VP_INLINE inline VP_INLINED
#define VP_UNROLL _Pragma("GCC unroll 16")

namespace vp {
namespace {

constexpr Index kLanes = VP_LANES;
typedef float Real __attribute__((vector_size(4 * VP_LANES)));
typedef int Bits __attribute__((vector_size(4 * VP_LANES)));
typedef float Quad __attribute__((vector_size(16)));

VP_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
VP_INLINE Index blocks_of(Index size, Index block) { return (size + block - 1) / block; }
VP_INLINE Real splat(float x) { return x - Real{}; }
VP_INLINE Real magnitude(Real x) { return (Real)((Bits)x & 0x7fffffff); }

VP_INLINE Real load(const float* from) {
  Real x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

VP_INLINE void store(float* to, Real x) { std::memcpy(to, &x, sizeof x); }

// Each instruction set gives root, any, the first `count` lanes of a load or store (the others read
// as 0), and `totals`: the sums of the lanes of four vectors.
#if defined(__AVX2__)
VP_INLINE Quad totals(__m256 a, __m256 b, __m256 c, __m256 d) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
#endif

#if defined(__AVX512F__) && VP_LANES == 16
VP_INLINE Real root(Real x) { return _mm512_sqrt_ps(x); }
VP_INLINE bool any(Bits mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
VP_INLINE Real load_first(const float* from, Index count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
VP_INLINE void store_first(float* to, Real x, Index count) { _mm512_mask_storeu_ps(to, (1 << count) - 1, x); }
VP_INLINE __m256 folded(Real x) { return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1); }
VP_INLINE Quad totals(Real a, Real b, Real c, Real d) { return totals(folded(a), folded(b), folded(c), folded(d)); }
#elif defined(__AVX2__) && VP_LANES == 8
VP_INLINE Real root(Real x) { return _mm256_sqrt_ps(x); }
VP_INLINE bool any(Bits mask) { return _mm256_movemask_ps((Real)mask); }
VP_INLINE __m256i first_lanes(Index count) { return (__m256i)(Bits{0, 1, 2, 3, 4, 5, 6, 7} < int(count)); }
VP_INLINE Real load_first(const float* from, Index count) { return _mm256_maskload_ps(from, first_lanes(count)); }
VP_INLINE void store_first(float* to, Real x, Index count) { _mm256_maskstore_ps(to, first_lanes(count), x); }
#else
VP_INLINE Real root(Real x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
VP_INLINE bool any(Bits mask) {
  int found = 0;
  for (int i = 0; i < kLanes; ++i) found |= mask[i];
  return found;
}
VP_INLINE Real load_first(const float* from, Index count) {
  Real x = {};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}
VP_INLINE void store_first(float* to, Real x, Index count) { std::memcpy(to, &x, count * sizeof(float)); }
VP_INLINE Quad totals(Real a, Real b, Real c, Real d) {
  Quad sums = {};
  for (int i = 0; i < kLanes; ++i) sums += Quad{a[i], b[i], c[i], d[i]};
  return sums;
}
#endif

VP_INLINE void transpose_quads(Quad (&q)[4]) {
#if defined(__SSE2__)
  _MM_TRANSPOSE4_PS(q[0], q[1], q[2], q[3]);
#else
  const Quad a = q[0], b = q[1], c = q[2], d = q[3];
  for (int i = 0; i < 4; ++i) q[i] = Quad{a[i], b[i], c[i], d[i]};
#endif
}

// These stop at the end of an array of which `left` elements remain.
VP_INLINE Real load(const float* from, Index left) { return left >= kLanes ? load(from) : load_first(from, left); }
VP_INLINE void store(float* to, Real x, Index left) { left >= kLanes ? store(to, x) : store_first(to, x, left); }

// min(x, cap), or NaN for NaN, as the instruction does with its operands in this order.
VP_INLINE Real capped(Real x, float cap) {
#if defined(__AVX512F__) && VP_LANES == 16
  return _mm512_min_ps(splat(cap), x);
#elif defined(__AVX2__) && VP_LANES == 8
  return _mm256_min_ps(splat(cap), x);
#else
  return cap < x ? splat(cap) : x;
#endif
}

// 1 / x and 1 / √x for finite x above ½. AVX-512's estimates and a Newton step beat its divider.
#if defined(__AVX512F__) && VP_LANES == 16
VP_INLINE Real reciprocal(Real x) {
  const Real y = _mm512_rcp14_ps(x);
  return y + y * (1.f - x * y);
}
VP_INLINE Real inverse_root(Real x) {
  const Real y = _mm512_rsqrt14_ps(x);
  return y + 0.5f * y * (1.f - x * y * y);
}
#else
VP_INLINE Real reciprocal(Real x) { return 1.f / x; }
VP_INLINE Real inverse_root(Real x) { return 1.f / root(x); }
#endif

// 2ˣ for −126 ≤ x ≤ 0, to 2e-7.
VP_INLINE Real power_of_two(Real x) {
  const float shift = 12583039.f;  // 1.5 · 2²³ + 127: adding it leaves a biased exponent in the low bits
  const Real shifted = x + shift, f = x - (shifted - shift), f2 = f * f;
  const Real fraction = (1.f + 0.69314697f * f) +
                        f2 * ((0.24022242f + 0.055507327f * f) + f2 * (0.009671514f + 0.0013264727f * f));
  typedef unsigned Unsigned __attribute__((vector_size(sizeof(Real))));
  return fraction * (Real)((Unsigned)shifted << 23);
}

// eˣ for x ≤ 0; 0 below the smallest normal number.
VP_INLINE Real exponential(Real x) { return x < -87.f ? Real{} : power_of_two(x * 1.44269504f); }

// log x for a positive normal x, to 2e-7 of its size or of 1; NaN for NaN.
VP_INLINE Real logarithm(Real x) {
  const Bits exponent = ((Bits)x - 0x3f3504f3) >> 23;  // leaves a fraction between 1/√2 and √2
  const Real fraction = (Real)((Bits)x - exponent * (1 << 23)), z = (fraction - 1.f) * reciprocal(fraction + 1.f), zz = z * z;
  const Real whole = __builtin_convertvector(exponent, Real) + 0.f * x;
  return 0.693147181f * whole + z * (2.f + zz * (0.66655435f + 0.41209525f * zz));  // 2 atanh z
}

VP_INLINE Bits lane_numbers() {
  Bits numbers;
  VP_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Lane i gets lane `from[i]` of a and b together.
VP_INLINE Real shuffled(Real a, Real b, Bits from) {
#ifdef __clang__
  Real x;
  VP_UNROLL
  for (int i = 0; i < kLanes; ++i) x[i] = from[i] < kLanes ? a[from[i] % kLanes] : b[from[i] % kLanes];
  return x;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

}  // namespace
}  // namespace vp
