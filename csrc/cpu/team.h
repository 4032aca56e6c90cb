// Threads and scratch memory.
#pragma once

#include <cstdlib>
#include <new>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "lanes.h"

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
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// `work` is in multiply-adds. Below the limit, waking other threads costs more than it saves.
template <class Body>
void run_team(const Placement& placement, double work, Body body) {
#ifdef _OPENMP
  if (placement.threads > 1 && work >= 65536) {
#pragma omp parallel num_threads(placement.threads)
    body(Team{omp_get_thread_num(), omp_get_num_threads()});
    return;
  }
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
