// How the norms and softmax of ../groups.h meet the processor's vectors and threads.
#pragma once

#include "team.h"
// After team.h, which defines Real.
#include "../groups.h"

namespace vp {
namespace {

// One vector of an array. Its lanes have successive channels, or all have the same one.
template <bool is_full>
struct Place {
  Index at, count, channel;
  bool has_one_channel;

  VP_INLINE Real read(const float* from) const { return is_full ? load(from + at) : load_first(from + at, count); }
  VP_INLINE Real read(Array from) const { return read(floats(from.data)); }
  VP_INLINE void write(float* to, Real x) const { is_full ? store(to + at, x) : store_first(to + at, x, count); }
  VP_INLINE void write(Array to, Real x) const { write(floats(to.data), x); }
  VP_INLINE Real of_channel(const float* from) const {
    return has_one_channel ? splat(from[channel]) : is_full ? load(from + channel) : load_first(from + channel, count);
  }

  template <int size>
  VP_INLINE Reals<size> or_else(Reals<size> x, const Reals<size>& padding) const {
    VP_UNROLL
    for (int i = 0; i < size && !is_full; ++i) x.at[i] = lane_numbers() < int(count) ? x.at[i] : padding.at[i];
    return x;
  }
};

// Runs of neighbouring values. Where a run is one vector, it may hold several groups of `width` lanes each.
struct Group {
  Index first, runs, stride, length, first_channel, width;
  bool has_a_run_per_channel;

  template <class Body>
  VP_INLINE void each(Body body) const {
    for (Index run = 0, start = first; run < runs; ++run, start += stride) {
      const auto channel = [&](Index i) { return first_channel + (has_a_run_per_channel ? run : i); };
      Index i = 0;
      for (; i + kLanes <= length; i += kLanes) body(Place<true>{start + i, kLanes, channel(i), has_a_run_per_channel});
      if (i < length) body(Place<false>{start + i, length - i, channel(i), has_a_run_per_channel});
    }
  }

  template <class State, class Terms, class Merge>
  VP_INLINE State fold(State start, Terms terms, Merge merge) const {
    State total = start, recent = start;  // in two levels, so that a long sum keeps its digits
    unsigned count = 0;
    each([&](auto at) {
      recent = merge(recent, at.or_else(terms(at), start));
      if (++count % 128 == 0) total = merge(total, recent), recent = start;
    });
    total = merge(total, recent);
    VP_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      if (distance >= width) break;
      State other = total;
      for (Real& x : other.at) x = shuffled(x, x, lane_numbers() ^ distance);
      total = merge(total, other);
    }
    return total;
  }
};

// `flatten` inlines the formulas' lambdas, whose vectors would otherwise pass through memory.
template <bool is_backward, class Problem>
__attribute__((flatten)) void solve_share(const Problem p, Team team) {
  const Groups g = p.groups;
  const bool shares_vectors = g.is_channels_last && g.positions > 1 && kLanes % g.channels == 0;
  const Index together = shares_vectors ? kLanes / g.channels : 1, per_row = blocks_of(g.count, together);
  const Range range = team.share(g.rows * per_row);
  for (Index task = range.begin; task < range.end; ++task) {
    const Index row = task / per_row, group = task % per_row * together, channel = group * g.channels;
    const Index all = g.count * g.channels, length = smaller(together, g.count - group) * g.channels;
    const Group by_positions = {row * g.positions * all + channel, g.positions, all, length, channel, kLanes / together, false};
    const Group by_channels = {(row * all + channel) * g.positions, g.channels, g.positions, g.positions, channel, kLanes, true};
    const Group chosen = g.is_channels_last || g.positions == 1 ? by_positions : by_channels;
    is_backward ? backward(p, chosen) : forward(p, chosen);
  }
}

// `work` is what one value costs, in multiply-adds.
template <class Problem>
void solve_groups(const Problem& p, const Placement& placement, double work) {
  const Index size = p.groups.rows * p.groups.count * p.groups.channels * p.groups.positions;
  if (size == 0) return;
  run_team(placement, work * size, [&](Team team) { p.grad_var ? solve_share<true>(p, team) : solve_share<false>(p, team); });
}

void norm(const NormProblem& p, const Placement& placement) { solve_groups(p, placement, 4); }
void softmax(const SoftmaxProblem& p, const Placement& placement) { solve_groups(p, placement, 128); }

}  // namespace
}  // namespace vp
