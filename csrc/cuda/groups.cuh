// How the norms and softmax of ../groups.h meet a GPU's warps.
#pragma once

#include "device.cuh"
// After device.cuh, which defines Real.
#include "../groups.h"

namespace vp {
namespace {

struct Place {
  Index at, channel;

  VP_INLINE Real read(const float* from) const { return from[at]; }
  VP_INLINE Real read(Array from) const { return load(from, at); }
  VP_INLINE void write(float* to, Real x) const { to[at] = x; }
  VP_INLINE void write(Array to, Real x) const { store(to, at, x); }
  VP_INLINE Real of_channel(const float* from) const { return from[channel]; }
};

// `width` neighbouring lanes of a warp share a group. Beyond the last group they only take part in shuffles.
struct Group {
  Groups all;
  Index number;
  int lane, width;

  template <class Body>
  VP_INLINE void each(Body body) const {
    if (number >= all.rows * all.count) return;
    const Index row = number / all.count, first_channel = number % all.count * all.channels;
    // A value is one of `inner` neighbours in one of `outer` runs.
    const bool by_positions = all.is_channels_last || all.positions == 1;
    const Index outer = by_positions ? all.positions : all.channels, inner = by_positions ? all.channels : all.positions;
    const Index stride = by_positions ? all.count * all.channels : inner, runs_ahead = width / inner, ahead = width % inner;
    const Index first = by_positions ? row * outer * stride + first_channel : number * outer * inner;
    for (Index run = lane / inner, i = lane % inner; run < outer;) {
      body(Place{first + run * stride + i, first_channel + (by_positions ? i : run)});
      run += runs_ahead, i += ahead;
      if (i >= inner) i -= inner, ++run;
    }
  }

  template <class State, class Terms, class Merge>
  VP_INLINE State fold(State start, Terms terms, Merge merge) const {
    State total = start, recent = start;  // in two levels, so that a long sum keeps its digits
    unsigned count = 0;
    each([&](Place at) {
      recent = merge(recent, terms(at));
      if (++count % 128 == 0) total = merge(total, recent), recent = start;
    });
    total = merge(total, recent);
    for (int distance = 1; distance < width; distance *= 2) {
      State other = total;
      VP_UNROLL
      for (Real& x : other.at) x = __shfl_xor_sync(0xffffffffu, x, distance);
      total = merge(total, other);
    }
    return total;
  }
};

template <class Problem, bool is_backward>
__global__ void __launch_bounds__(kThreads, 1) groups_kernel(Problem p, int width) {
  const int lane = threadIdx.x % kWarp;
  for (Index warp = thread_index() - lane; warp < p.groups.rows * p.groups.count * width; warp += thread_count()) {
    const Group group = {p.groups, (warp + lane) / width, lane % width, width};
    is_backward ? backward(p, group) : forward(p, group);
  }
}

}  // namespace
}  // namespace vp
