// The affine map for few rows, reading W once. Vectors run along the input axis, so any batch size fills them.
#pragma once

#include "panels.h"

namespace vp {
namespace {

constexpr Index kTileOutputs = 4;   // rows of W in a tile
constexpr Index kTileDepth = 1024;  // its columns: a tile stays in L1 while the batch passes by
constexpr Index kBlockRows = kLanes == 16 ? 6 : 3;  // rows of the batch whose sums fit the registers
constexpr Index kOperandFloats = 100000;  // operands that stay in L2 while the tiles pass by

// Up to four rows of a matrix. Missing ones repeat the last, and their results are not stored.
struct Tile {
  const float* row[kTileOutputs];
  Index outputs, depth;

  Tile(const float* corner, Index stride, Index outputs, Index depth) : outputs(outputs), depth(depth) {
    for (Index i = 0; i < kTileOutputs; ++i) row[i] = corner + smaller(i, outputs - 1) * stride;
  }

  VP_INLINE void add_to(float* out, const Real (&sums)[kTileOutputs]) const {
    const Quad total = totals(sums[0], sums[1], sums[2], sums[3]);
    if (outputs == kTileOutputs) {
      Quad stored;
      std::memcpy(&stored, out, sizeof stored);
      stored += total;
      std::memcpy(out, &stored, sizeof stored);
    } else {
      for (Index i = 0; i < outputs; ++i) out[i] += total[i];
    }
  }
};

// One row of the batch, with W² and |W| formed in registers. `ahead` is the distance to the next tile.
template <int products>
void multiply_row(const Tile& tile, Index ahead, const float* x, Index stride, float* out, Index plane) {
  Real sums[products][kTileOutputs] = {};
  const auto accumulate = [&](Index k, Index left) __attribute__((always_inline)) {
    VP_UNROLL
    for (int i = 0; i < kTileOutputs; ++i) {
      __builtin_prefetch(tile.row[i] + k + ahead, 0, 2);
      const Real w = load(tile.row[i] + k, left);
      sums[0][i] += w * load(x + k);
      if constexpr (products > 1) sums[1][i] += w * w * load(x + stride + k);
      if constexpr (products > 2) sums[2][i] += magnitude(w) * load(x + 2 * stride + k);
    }
  };
  Index k = 0;
  for (; k + kLanes <= tile.depth; k += kLanes) accumulate(k, kLanes);
  if (k < tile.depth) accumulate(k, tile.depth - k);
  VP_UNROLL
  for (int j = 0; j < products; ++j) tile.add_to(out + j * plane, sums[j]);
}

// W, W² or |W| of a tile, with the four rows' vectors interleaved.
void pack_tile(const Tile& tile, int operand, Real* packed) {
  for (Index k = 0; k < tile.depth; k += kLanes) {
    VP_UNROLL
    for (int i = 0; i < kTileOutputs; ++i) {
      const Real w = load(tile.row[i] + k, tile.depth - k);
      *packed++ = operand == Operands::var ? w * w : operand == Operands::std ? magnitude(w) : w;
    }
  }
}

// The next tile comes from memory in 4 · 2^shift pieces, one for each block: in a burst it would
// stall the arithmetic.
struct Fetch {
  Index ahead, shift, calls = 0;

  const float* next(const Tile& tile) {
    const Index row = calls >> shift, piece = calls++ & ((1 << shift) - 1);
    return row < kTileOutputs ? tile.row[row] + ahead + (piece * tile.depth >> shift) : tile.row[0];
  }
};

// A packed tile times `rows` rows of one operand, fetching a piece meanwhile.
template <int rows>
void multiply_packed(const Tile& tile, const Real* packed, Fetch& fetch, const float* x, Index stride, float* out,
                     Index out_stride) {
  Real sums[rows][kTileOutputs] = {};
  const float* upcoming = fetch.next(tile);
  const Index pace = kLanes >> fetch.shift;
  for (Index k = 0, depth = tile.depth; k < depth; k += kLanes, packed += kTileOutputs, upcoming += pace) {
    __builtin_prefetch(upcoming, 0, 2);
    Real values[rows];
    VP_UNROLL
    for (int r = 0; r < rows; ++r) values[r] = load(x + r * stride + k);
    VP_UNROLL
    for (int i = 0; i < kTileOutputs; ++i) {
      Real w = packed[i];
#ifdef __AVX2__
      // Nearly all registers are in use: GCC must neither repeat this load nor hoist the next one.
      asm volatile("" : "+v"(w) : : "memory");
#endif
      VP_UNROLL
      for (int r = 0; r < rows; ++r) sums[r][i] += w * values[r];
    }
  }
  VP_UNROLL
  for (int r = 0; r < rows; ++r) tile.add_to(out + r * out_stride, sums[r]);
}

template <int most>
auto packed_multiplier(Index rows) {
  if constexpr (most == 1) return multiply_packed<1>;
  else return rows == most ? multiply_packed<most> : packed_multiplier<most - 1>(rows);
}

// A tile times a block of the batch, for one operand.
void multiply_block(const Tile& tile, Fetch& fetch, int operand, const float* x, Index stride, Index rows,
                    float* out, Index out_stride) {
  Real packed[kTileOutputs * kTileDepth / kLanes];
  pack_tile(tile, operand, packed);
  for (Index row = 0; row < rows;) {
    const Index left = rows - row, count = left == kBlockRows + 1 ? left / 2 : smaller(left, kBlockRows);
    const auto multiply = packed_multiplier<kBlockRows>(count);
    multiply(tile, packed, fetch, x + row * stride, stride, out + row * out_stride, out_stride);
    row += count;
  }
}

void start_planes(const AffineProblem& p, Range outputs) {
  const Index plane = p.rows * p.outputs, bytes = (outputs.end - outputs.begin) * sizeof(float);
  const float* starts[3] = {floats(p.bias), p.bias_var, nullptr};
  for (int j = 0; j < 3; ++j)
    for (Index row = 0; row < p.rows; ++row) {
      float* out = p.planes + j * plane + row * p.outputs + outputs.begin;
      starts[j] ? std::memcpy(out, starts[j] + outputs.begin, bytes) : std::memset(out, 0, bytes);
    }
}

// Adds to the planes the products of one tile with a block of rows.
void multiply_tile(const AffineProblem& p, Operands x, Range rows, Index output, Index outputs, Range columns) {
  const Index corner = output * p.inputs + columns.begin, depth = columns.end - columns.begin;
  const Index plane = p.rows * p.outputs, ahead = kTileOutputs * p.inputs, count = rows.end - rows.begin;
  const int products = 1 + is_uncertain(p) + is_correlated(p);
  const Tile tile(floats(p.weight) + corner, p.inputs, outputs, depth);
  const Tile noise(p.weight_var ? p.weight_var + corner : tile.row[0], p.inputs, outputs, depth);
  const auto operand = [&](Index row, int which) { return x.at(row, which) + columns.begin; };
  if (p.rows <= 3) {
    const auto multiply = products == 3 ? multiply_row<3> : products == 2 ? multiply_row<2> : multiply_row<1>;
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* out = p.planes + row * p.outputs + output;
      multiply(tile, ahead, operand(row, 0), x.stride, out, plane);
      if (p.weight_var) multiply_row<1>(noise, ahead, operand(row, Operands::second), 0, out + plane, 0);
    }
    return;
  }
  float* out = p.planes + rows.begin * p.outputs + output;
  const Index stride = Operands::count * x.stride;
  const Index calls = products * blocks_of(count, kBlockRows);
  Fetch fetch = {ahead, (calls >= 8) + (calls >= 16)}, fetch_noise = {ahead, 0};
  for (int j = 0; j < products; ++j)
    multiply_block(tile, fetch, j, operand(rows.begin, j), stride, count, out + j * plane, p.outputs);
  if (p.weight_var)
    multiply_block(noise, fetch_noise, Operands::second, operand(rows.begin, Operands::second), stride, count,
                   out + plane, p.outputs);
}

// Fills p.planes. Every member of the team calls it; the planes are complete when it returns.
void compute_planes(const AffineProblem& p, float* scratch, Team team) {
  const Operands x = {scratch, Operands::stride_for(p.inputs)};
  const Range rows = team.share(p.rows);
  for (Index row = rows.begin; row < rows.end; ++row) DenseRows{}(p, row, x.at(row, 0), x.stride);
  const Range outputs = team.share(p.outputs, 16);
  start_planes(p, outputs);
  team.wait();
  if (p.inputs > 0 && p.rows > 0) {
    // A single row needs no packing, so it streams whole rows of W.
    const Index slices = p.rows == 1 ? 1 : blocks_of(p.inputs, kTileDepth);
    const Index depth = 16 * blocks_of(p.inputs, 16 * slices);
    const Index operands = 1 + is_uncertain(p) + is_correlated(p) + (p.weight_var != nullptr);
    const Index blocks = blocks_of(p.rows * operands * depth, kOperandFloats);
    const Index block = kBlockRows * blocks_of(p.rows, kBlockRows * blocks);
    for (Index row = 0; row < p.rows; row += block)
      for (Index k = 0; k < p.inputs; k += depth)
        for (Index n = outputs.begin; n < outputs.end; n += kTileOutputs)
          multiply_tile(p, x, {row, smaller(row + block, p.rows)}, n, smaller(kTileOutputs, outputs.end - n),
                        {k, smaller(k + depth, p.inputs)});
  }
  team.wait();
}

VP_INLINE Planes load_planes(const float* from, Index plane, Index left) {
  return {load(from, left), load(from + plane, left), load(from + 2 * plane, left)};
}

void finish_planes(const AffineProblem& p, Team team) {
  const Index size = p.rows * p.outputs;
  const Range range = team.share(size, 16);
  for (Index i = range.begin; i < range.end; i += kLanes) {
    const Gaussian y = load_planes(p.planes + i, size, size - i).moments(p.rho);
    store(floats(p.out_mean) + i, y.mean, size - i);
    store(p.out_var + i, y.var, size - i);
  }
  if (p.activation.function != Function::identity)
    activate_range<false>({size, p.activation, p.out_mean, p.out_var, nullptr, nullptr, p.out_mean, p.out_var}, range);
}

void affine(const AffineProblem& problem, const Placement& placement) {
  AffineProblem p = problem;
  const Index operand_floats = Operands::floats_for(p.rows, p.inputs);
  const Scratch scratch(operand_floats + (p.planes ? 0 : 3 * p.rows * p.outputs));
  if (!p.planes) p.planes = scratch.data + operand_floats;
  run_team(placement, 2. * p.rows * p.inputs * p.outputs, [&](Team team) {
    compute_planes(p, scratch.data, team);
    if (p.out_mean) finish_planes(p, team);
  });
}

void panels(const AffineProblem& p, const Placement& placement) { affine_by_panels(p, DenseRows{}, placement); }

}  // namespace
}  // namespace vp
