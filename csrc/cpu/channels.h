// A calibration's gains and coherent directions, in one pass over the input's and the output's variances.
#pragma once

#include "team.h"

namespace vp {
namespace {

// Channels are the last axis. `spread` has been transposed, so that vectors run along the outputs.
void correct_row(const ChannelsProblem& p, const float* spread, Index row) {
  Real sums[kDirections] = {};
  for (Index k = 0; k < p.inputs; k += kLanes) {
    const Real s = root(load(p.in_var + row * p.inputs + k, p.inputs - k));
    VP_UNROLL
    for (int r = 0; r < kDirections; ++r) sums[r] += s * load(p.directions + r * p.inputs + k, p.inputs - k);
  }
  Quad squares[kDirections / 4];
  VP_UNROLL
  for (int r = 0; r < kDirections; r += 4) {
    const Quad total = totals(sums[r], sums[r + 1], sums[r + 2], sums[r + 3]);
    squares[r / 4] = total * total;
  }
  for (Index k = 0; k < p.outputs; k += kLanes) {
    const Index left = p.outputs - k;
    Real var = load(p.gain + k, left) * load(p.var + row * p.outputs + k, left);
    VP_UNROLL
    for (int r = 0; r < kDirections; ++r) var += squares[r / 4][r % 4] * load(spread + r * p.outputs + k, left);
    store(p.out_var + row * p.outputs + k, var, left);
  }
}

// Vectors run along the positions, `kPair` of them at a time.
constexpr int kPair = kLanes == 16 ? 2 : 1;

void correct_positions(const ChannelsProblem p, Index row, Index first) {
  Real sums[kPair][kDirections] = {};
  const Index count = smaller(kPair * kLanes, p.positions - first);
  const auto left = [&](int j) { return count > j * kLanes ? count - j * kLanes : 0; };
  const float* in = p.in_var + row * p.inputs * p.positions + first;
  for (Index k = 0; k < p.inputs; ++k, in += p.positions) {
    VP_UNROLL
    for (int j = 0; j < kPair; ++j) {
      __builtin_prefetch(in + (j + kPair) * kLanes, 0, 2);
      const Real s = root(load(in + j * kLanes, left(j)));
      VP_UNROLL
      for (int r = 0; r < kDirections; ++r) sums[j][r] += p.directions[r * p.inputs + k] * s;
    }
  }
  for (auto& directions : sums)
    for (Real& sum : directions) sum *= sum;
  for (Index k = 0, at = row * p.outputs * p.positions + first; k < p.outputs; ++k, at += p.positions) {
    VP_UNROLL
    for (int j = 0; j < kPair; ++j) {
      __builtin_prefetch(p.var + at + (j + kPair) * kLanes, 0, 2);
      Real var = p.gain[k] * load(p.var + at + j * kLanes, left(j));
      VP_UNROLL
      for (int r = 0; r < kDirections; ++r) var += p.spread[k * kDirections + r] * sums[j][r];
      store(p.out_var + at + j * kLanes, var, left(j));
    }
  }
}

void channels(const ChannelsProblem& p, const Placement& placement) {
  const Scratch transposed(p.positions == 1 ? p.outputs * kDirections : 0);
  for (Index k = 0; k < p.outputs && p.positions == 1; ++k)
    for (int r = 0; r < kDirections; ++r) transposed.data[r * p.outputs + k] = p.spread[k * kDirections + r];
  run_team(placement, 8. * p.rows * p.positions * (p.inputs + p.outputs), [&](Team team) {
    const Index blocks = blocks_of(p.positions, kPair * kLanes);
    const Range range = team.share(p.rows * blocks);
    for (Index task = range.begin; task < range.end; ++task)
      if (p.positions == 1) correct_row(p, transposed.data, task);
      else correct_positions(p, task / blocks, task % blocks * kPair * kLanes);
  });
}

}  // namespace
}  // namespace vp
