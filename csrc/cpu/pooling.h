// Max pooling and its gradients. Lanes run along the outputs of all maps, so that any window fills them.
#pragma once

#include "team.h"
// After team.h, which defines Real.
#include "../moments.h"

namespace vp {
namespace {

constexpr Index kPoolBlock = 128;  // outputs that are folded together: each fold is one long chain
constexpr Index kPoolTaps = 16;    // taps that are gathered together, so that a cache line is read once

// One value for each output of a block.
struct alignas(64) PoolRow {
  float mean[kPoolBlock], var[kPoolBlock];

  VP_INLINE Gaussian get(Index i) const { return {load(mean + i), load(var + i)}; }
  VP_INLINE void set(Index i, Gaussian x) { store(mean + i, x.mean), store(var + i, x.var); }
};

// Calls body(tap, lane, input, count) for each run of a block's outputs that are channels of one
// window. `input` is where that tap's channels start, or −1 for padding.
template <class Body>
VP_INLINE void each_run(const Windows w, Range block, Range taps, Body body) {
  Index channel = block.begin % w.channels, output = block.begin / w.channels % w.outputs;
  Index map_start = block.begin / w.channels / w.outputs * w.inputs;
  for (Index lane = 0, count; lane < block.end - block.begin; lane += count, channel = 0) {
    count = smaller(w.channels - channel, block.end - block.begin - lane);
    for (Index tap = taps.begin; tap < taps.end; ++tap) {
      const Index position = w.table[tap * w.outputs + output];
      body(tap - taps.begin, lane, position < 0 ? -1 : (map_start + position) * w.channels + channel, count);
    }
    if (++output == w.outputs) output = 0, map_start += w.inputs;
  }
}

// Whether these entries of the table are inputs at a distance of `step`.
VP_INLINE bool is_regular(const Index* table, Index count, Index step) {
  Index differences = table[0] >> 63;
  _Pragma("GCC unroll 1") for (Index i = 0; i < count; ++i) differences |= table[i] - table[0] - i * step;
  return differences == 0;
}

// Whether a map has one output, and these taps are neighbours: then a block is a matrix to transpose.
inline bool is_matrix(Windows w, Range block, Range taps) {
  const bool is_in_quads = (block.end - block.begin) % 4 == 0 && (taps.end - taps.begin) % 4 == 0;
  return w.channels == 1 && w.outputs == 1 && is_in_quads && is_regular(w.table + taps.begin, taps.end - taps.begin, 1);
}

// Writes 4 × 4 values to `to`, transposed, or adds them to it.
template <bool adds>
VP_INLINE void transpose_tile(const float* from, Index from_stride, float* to, Index to_stride) {
  Quad q[4], old = {};
  VP_UNROLL
  for (int i = 0; i < 4; ++i) std::memcpy(q + i, from + i * from_stride, sizeof old);
  transpose_quads(q);
  VP_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (adds) std::memcpy(&old, to + i * to_stride, sizeof old), q[i] += old;
    std::memcpy(to + i * to_stride, q + i, sizeof old);
  }
}

// Calls body(tap, lane, input) for the corner of each tile of such a matrix.
template <class Body>
VP_INLINE void each_tile(Windows w, Range block, Range taps, Body body) {
  for (Index lane = 0; lane < block.end - block.begin; lane += 4)
    for (Index tap = 0; tap < taps.end - taps.begin; tap += 4)
      body(tap, lane, (block.begin + lane) * w.inputs + w.table[taps.begin] + tap);
}

constexpr Index kRowFloats = sizeof(PoolRow) / sizeof(float);

// Every other value of 2 kLanes − 1.
VP_INLINE Real load_alternate(const float* from) {
  const Bits even = 2 * lane_numbers();
  return shuffled(load(from), load(from + kLanes - 1), even < int(kLanes) ? even : even + 1);
}

// One tap of neighbouring outputs of one map, which has no channels.
VP_INLINE void gather_outputs(const Index* table, Index count, const float* mean, const float* var, float* to_mean, float* to_var) {
  Index i = 0;
  const Index run = count >= kLanes && is_regular(table, count, 2) ? count - count % kLanes : 0;
  for (; i < run; i += kLanes) store(to_mean + i, load_alternate(mean + table[i])), store(to_var + i, load_alternate(var + table[i]));
  for (; i < count; ++i)
    if (__builtin_expect(table[i] < 0, 0)) to_mean[i] = kPadding, to_var[i] = 0.f;
    else to_mean[i] = mean[table[i]], to_var[i] = var[table[i]];
}

void gather(const Windows w, const float* mean, const float* var, Range block, Range taps, PoolRow* rows) {
  if (is_matrix(w, block, taps))
    return each_tile(w, block, taps, [&](Index tap, Index lane, Index input) VP_INLINED {
      transpose_tile<false>(mean + input, w.inputs, rows[tap].mean + lane, kRowFloats);
      transpose_tile<false>(var + input, w.inputs, rows[tap].var + lane, kRowFloats);
    });
  if (w.channels == 1) {
    Index output = block.begin % w.outputs, start = block.begin / w.outputs * w.inputs;
    for (Index lane = 0, count; lane < block.end - block.begin; lane += count, output = 0, start += w.inputs) {
      count = smaller(w.outputs - output, block.end - block.begin - lane);
      for (Index tap = taps.begin; tap < taps.end; ++tap) {
        PoolRow& row = rows[tap - taps.begin];
        gather_outputs(w.table + tap * w.outputs + output, count, mean + start, var + start, row.mean + lane, row.var + lane);
      }
    }
    return;
  }
  each_run(w, block, taps, [&](Index tap, Index lane, Index input, Index count) VP_INLINED {
    for (Index i = 0; i < count; i += kLanes) {
      store(rows[tap].mean + lane + i, input < 0 ? splat(kPadding) : load(mean + input + i, count - i), count - i);
      store(rows[tap].var + lane + i, input < 0 ? Real{} : load(var + input + i, count - i), count - i);
    }
  });
}

// Adds each tap's values to its input's.
void scatter(const Windows w, float* mean, float* var, Range block, Range taps, const PoolRow* rows) {
  if (is_matrix(w, block, taps))
    return each_tile(w, block, taps, [&](Index tap, Index lane, Index input) VP_INLINED {
      transpose_tile<true>(rows[tap].mean + lane, kRowFloats, mean + input, w.inputs);
      transpose_tile<true>(rows[tap].var + lane, kRowFloats, var + input, w.inputs);
    });
  each_run(w, block, taps, [&](Index tap, Index lane, Index input, Index count) VP_INLINED {
    if (input < 0) return;
    if (count == 1) mean[input] += rows[tap].mean[lane], var[input] += rows[tap].var[lane];
    for (Index i = 0, left = count; count > 1 && i < count; i += kLanes, left -= kLanes) {
      store(mean + input + i, load(mean + input + i, left) + load(rows[tap].mean + lane + i, left), left);
      store(var + input + i, load(var + input + i, left) + load(rows[tap].var + lane + i, left), left);
    }
  });
}

// Gathers some taps of a block into `rows`, and folds them into `best`. `before`, unless null, gets
// the largest before each.
void fold(const Windows& w, const float* mean, const float* var, Range block, Range taps, PoolRow* rows, PoolRow& best,
          PoolRow* before) {
  gather(w, mean, var, block, taps, rows);
  for (Index tap = 0; tap < taps.end - taps.begin; ++tap)
    for (Index i = 0; i < block.end - block.begin; i += 2 * kLanes) {  // in pairs, whose chains overlap
      Gaussian a = rows[tap].get(i), b = rows[tap].get(i + kLanes);
      a.var = checked_variance(a.var), b.var = checked_variance(b.var);
      if (taps.begin + tap > 0) {
        if (before) before[tap].set(i, best.get(i)), before[tap].set(i + kLanes, best.get(i + kLanes));
        a = larger(best.get(i), a), b = larger(best.get(i + kLanes), b);
      }
      best.set(i, a), best.set(i + kLanes, b);
    }
}

inline Range taps_of(const Windows& w, Index part) { return {part * kPoolTaps, smaller((part + 1) * kPoolTaps, w.taps)}; }

void max_pool(const MaxPoolProblem& p, const Placement& placement) {
  const Windows w = p.windows;
  run_team(placement, 32. * w.maps * w.outputs * w.channels * w.taps, [&](Team team) {
    PoolRow rows[kPoolTaps] = {}, best;
    const Range own = team.share(w.maps * w.outputs * w.channels, kLanes);
    for (Index first = own.begin; first < own.end; first += kPoolBlock) {
      const Range block = {first, smaller(first + kPoolBlock, own.end)};
      for (Index part = 0; part < blocks_of(w.taps, kPoolTaps); ++part)
        fold(w, floats(p.mean), p.var, block, taps_of(w, part), rows, best, nullptr);
      for (Index i = 0; first + i < block.end; i += kLanes) {
        store(floats(p.out_mean) + first + i, best.get(i).mean, block.end - first - i);
        store(p.out_var + first + i, best.get(i).var, block.end - first - i);
      }
    }
  });
}

// Adds a block's gradients to its inputs'. `starts` gets the largest before each part of the taps,
// and each part is folded again from there, so that a long window stays in the cache.
void pull_back_block(const MaxPoolBackwardProblem& p, Range block, PoolRow* starts, PoolRow* rows) {
  const Windows& w = p.windows;
  const Index parts = blocks_of(w.taps, kPoolTaps), count = block.end - block.begin;
  PoolRow before[kPoolTaps], carried;
  for (Index part = 1; part < parts; ++part) {
    starts[part] = starts[part - 1];
    fold(w, floats(p.mean), p.var, block, taps_of(w, part - 1), rows, starts[part], nullptr);
  }
  for (Index i = 0; i < count; i += kLanes)
    carried.set(i, {load(floats(p.grad_mean) + block.begin + i, count - i), load(p.grad_var + block.begin + i, count - i)});
  for (Index part = parts - 1; part >= 0; --part) {
    const Range taps = taps_of(w, part);
    fold(w, floats(p.mean), p.var, block, taps, rows, starts[part], before);
    for (Index tap = taps.end - taps.begin - 1; tap >= 0; --tap)
      for (Index i = 0; i < count; i += kLanes) {
        Gaussian grad = carried.get(i);
        rows[tap].set(i, taps.begin + tap ? larger_backward(before[tap].get(i), rows[tap].get(i), grad) : grad);
        carried.set(i, grad);
      }
    scatter(w, floats(p.to_mean), p.to_var, block, taps, rows);
  }
}

// Windows may overlap, so each thread has whole maps.
void max_pool_backward(const MaxPoolBackwardProblem& p, const Placement& placement) {
  const Windows w = p.windows;
  const Index per_map = w.outputs * w.channels, map_size = w.inputs * w.channels, parts = blocks_of(w.taps, kPoolTaps);
  const Scratch starts(placement.threads * parts * kRowFloats);
  run_team(placement, 64. * w.maps * per_map * w.taps, [&](Team team) {
    PoolRow rows[kPoolTaps] = {};
    const Range maps = team.share(w.maps);
    for (Index cleared = maps.begin, first = maps.begin * per_map; first < maps.end * per_map; first += kPoolBlock) {
      const Range block = {first, smaller(first + kPoolBlock, maps.end * per_map)};
      const Index reached = blocks_of(block.end, per_map), bytes = (reached - cleared) * map_size * sizeof(float);
      std::memset(floats(p.to_mean) + cleared * map_size, 0, bytes), std::memset(p.to_var + cleared * map_size, 0, bytes);
      cleared = reached;
      pull_back_block(p, block, reinterpret_cast<PoolRow*>(starts.data) + team.member * parts, rows);
    }
  });
}

}  // namespace
}  // namespace vp
