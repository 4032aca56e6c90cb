// Stands in for csrc/cuda/runtime.h, so that the CUDA kernels and their launch code run on the host.
//
// The lanes of a warp are coroutines that take turns at every shuffle, which is the kernels' only
// means of communication. A shuffle that not all 32 lanes reach is an error, as on a GPU.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define VP_UNROLL

using __half = _Float16;

struct __nv_bfloat16 {
  std::uint16_t bits;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) {
    std::uint32_t wide;
    std::memcpy(&wide, &x, 4);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    const std::uint32_t wide = std::uint32_t(bits) << 16;
    float x;
    std::memcpy(&x, &wide, 4);
    return x;
  }
};

inline struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace host {

constexpr int kLanes = 32;
inline ucontext_t scheduler, lanes[kLanes];
inline float offered[2][kLanes];
inline bool finished[kLanes];
inline int turn;
inline std::function<void()> kernel;

inline void run_lane() {
  kernel();
  finished[threadIdx.x % kLanes] = true;
}

inline void run_warp(unsigned first_thread) {
  static std::vector<char> stacks[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    stacks[lane].resize(1 << 16);
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack = {stacks[lane].data(), 0, stacks[lane].size()};
    lanes[lane].uc_link = &scheduler;
    makecontext(&lanes[lane], run_lane, 0);
    finished[lane] = false;
  }
  for (int done = 0; done < kLanes; turn ^= 1) {
    for (int lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = first_thread + lane;
      swapcontext(&scheduler, &lanes[lane]);
      done += finished[lane];
    }
    if (done % kLanes) throw std::logic_error("some lanes left a warp while others wait in a shuffle");
  }
}

}  // namespace host

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  const int lane = threadIdx.x % host::kLanes, turn = host::turn;
  host::offered[turn][lane] = value;
  swapcontext(&host::lanes[lane], &host::scheduler);
  return host::offered[turn][lane ^ distance];
}

namespace vp {

template <class Where, class... Arguments>
void launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, const Where&, Arguments... arguments) {
  if (blocks == 0) throw std::logic_error("a launch with an empty grid");
  gridDim.x = blocks, blockDim.x = threads;
  host::kernel = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (unsigned first = 0; first < threads; first += host::kLanes) host::run_warp(first);
}

}  // namespace vp
