// What the kernels share: `Real` as a float, indices and loads.
#pragma once

#include VP_CUDA_RUNTIME

#define VP_INLINE __device__ __forceinline__
#define VP_INLINED

namespace vp {
namespace {

using Real = float;
VP_INLINE Real splat(float x) { return x; }
VP_INLINE Real root(Real x) { return sqrtf(x); }
VP_INLINE Real reciprocal(Real x) { return 1.f / x; }
VP_INLINE Real inverse_root(Real x) { return 1.f / sqrtf(x); }
VP_INLINE Real magnitude(Real x) { return fabsf(x); }
VP_INLINE Real exponential(Real x) { return expf(x); }
VP_INLINE Real power_of_two(Real x) { return exp2f(x); }
VP_INLINE Real logarithm(Real x) { return logf(x); }
VP_INLINE Real capped(Real x, float cap) { return cap < x ? cap : x; }
VP_INLINE bool any(bool condition) { return condition; }

}  // namespace
}  // namespace vp

#include "../moments.h"

namespace vp {
namespace {

constexpr int kWarp = 32, kThreads = 128;
constexpr int kOutputs = 4;  // rows of W per warp: neighbouring outputs, or one unit's four gates

// Every kernel loops over a flat grid with 64-bit indices, so no size is too large for it.
VP_INLINE Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
VP_INLINE Index thread_count() { return Index(gridDim.x) * blockDim.x; }

// `count` neighbours moved as one access of up to 16 bytes.
template <class T, int count>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Pack {
  T at[count];
};

template <int count, class T>
VP_INLINE Pack<T, count> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, count>*>(from);
}

template <class Problem>
VP_INLINE float rho_of(const Problem& p) {
  return p.stored_rho ? *p.stored_rho : p.rho;
}

template <class T>
VP_INLINE float load(const void* array, Index i) {
  return float(static_cast<const T*>(array)[i]);
}

template <class T>
VP_INLINE void store(void* array, Index i, float x) {
  static_cast<T*>(array)[i] = T(x);
}

// An absent array is zeros.
VP_INLINE float load(Array a, Index i) {
  if (!a.data) return 0.f;
  if (a.dtype == Dtype::float32) return load<float>(a.data, i);
  return a.dtype == Dtype::bfloat16 ? load<__nv_bfloat16>(a.data, i) : load<__half>(a.data, i);
}

VP_INLINE void store(Array a, Index i, float x) {
  if (a.dtype == Dtype::float32) store<float>(a.data, i, x);
  else if (a.dtype == Dtype::bfloat16) store<__nv_bfloat16>(a.data, i, x);
  else store<__half>(a.data, i, x);
}

}  // namespace
}  // namespace vp
