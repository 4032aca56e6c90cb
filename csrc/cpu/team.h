// Threads and scratch memory.
#pragma once

#include <cstdlib>
#include <new>

#include "lanes.h"

// The kernels must share torch's threads, since a second pool would fight the first. On Linux those
// are libgomp's. They are called by name, because Clang's OpenMP would bring a pool of its own.
#ifdef VP_LIBGOMP
extern "C" {
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}
#endif

namespace vp {
namespace {

struct Range {
  Index begin, end;
};

// One thread's view of the team that runs a kernel.
struct Team {
  int member, size;

  // This thread's part of [0, count), cut at multiples of `grain`.
  Range share(Index count, Index grain = 1) const {
    const Index units = blocks_of(count, grain);
    return {smaller(units * member / size * grain, count), smaller(units * (member + 1) / size * grain, count)};
  }

  void wait() const {
#ifdef VP_LIBGOMP
    if (size > 1) GOMP_barrier();
#endif
  }
};

// `work` is in multiply-adds. Below the limit, waking other threads costs more than it saves.
template <class Body>
void run_team(const Placement& placement, double work, Body body) {
#ifdef VP_LIBGOMP
  const auto as_member = [](void* shared) { (*static_cast<Body*>(shared))(Team{omp_get_thread_num(), omp_get_num_threads()}); };
  if (placement.threads > 1 && work >= 65536) return GOMP_parallel(as_member, &body, placement.threads, 0);
#endif
  body(Team{0, 1});
}

// Must be made outside run_team, which an exception cannot leave.
struct Scratch {
  float* const data;
  explicit Scratch(Index floats) : data(static_cast<float*>(std::aligned_alloc(64, 64 * (floats / 16 + 1)))) {
    if (!data) throw std::bad_alloc();
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(data); }
};

inline const float* floats(const void* data) { return static_cast<const float*>(data); }
inline float* floats(void* data) { return static_cast<float*>(data); }

}  // namespace
}  // namespace vp
