// The affine map for many rows. Panels of W are transposed, so that vectors run along the outputs and
// sums need no reduction across lanes. Each thread has a rectangle of the result, and waits for no other.
#pragma once

#include "bfloat16.h"
#include "operands.h"

namespace vp {
namespace {

constexpr int kPanelVectors = kLanes == 16 ? 4 : 2, kPanelRows = 6;  // their sums fill the registers
constexpr Index kPanel = kPanelVectors * kLanes;                     // outputs in a panel
constexpr Index kSliceDepth = kLanes == 16 ? 512 : 1024;             // a slice of a panel stays in L2
constexpr Index kMostBlockRows = 192;                                // they share a panel's transposition
constexpr Index kMostCachedWeights = 1 << 15;  // a W of this size stays in L2, with all that derives from it

inline bool is_narrow(const AffineProblem& p, int operand) {
  return p.bfloat16 && (operand == Operands::var || (operand == Operands::std && p.rho <= kMostBfloat16Rho));
}

// Some inputs of one panel: W, W², |W| and Σ, each as [input][kPanel outputs] and padded with zeros.
// A bfloat16 operand holds two inputs in each float.
struct Slice {
  float* data;
  Index first_input, depth;

  static Index floats_for(const AffineProblem& p, Index depth) {
    return (p.weight_var ? 4 : 1 + is_uncertain(p) + is_correlated(p)) * depth * kPanel;
  }
  float* at(int operand) const { return data + operand * depth * kPanel; }

  void fill(const AffineProblem p, Index first_output) const {
    const Index corner = first_output * p.inputs + first_input, outputs = smaller(kPanel, p.outputs - first_output);
    transpose(floats(p.weight) + corner, p.inputs, outputs, at(Operands::mean));
    if (p.weight_var) transpose(p.weight_var + corner, p.inputs, outputs, at(Operands::second));
    if (is_uncertain(p)) derive(Operands::var, p.bfloat16, [](Real w, Index) { return w * w; });
    if (is_correlated(p) && is_narrow(p, Operands::std))
      derive(Operands::std, true, [](Real w, Index k) { return magnitude(w) * dither(Words{} + unsigned(k)); });
    else if (is_correlated(p)) derive(Operands::std, false, [](Real w, Index) { return magnitude(w); });
  }

  template <class Function>
  VP_INLINE void derive(int operand, bool in_pairs, Function function) const {
    const auto of = [&](Index k, Index lane) {
      return k < depth ? function(load(data + k * kPanel + lane), first_input + k) : Real{};
    };
    float* to = at(operand);
    for (Index k = 0; k < depth; k += 1 + in_pairs)
      for (Index lane = 0; lane < kPanel; lane += kLanes, to += kLanes)
        store(to, in_pairs ? paired(of(k, lane), of(k + 1, lane)) : of(k, lane));
  }

  // In 4 × 4 blocks, which every instruction set shuffles in registers.
  void transpose(const float* from, Index stride, Index outputs, float* to) const {
    if (outputs < kPanel) std::memset(to, 0, depth * kPanel * sizeof(float));
    for (Index i = 0; i < outputs; i += 4)
      for (Index k = 0; k < depth; k += 4) {
        if (i + 4 > outputs || k + 4 > depth) {
          for (Index a = i; a < smaller(i + 4, outputs); ++a)
            for (Index b = k; b < smaller(k + 4, depth); ++b) to[b * kPanel + a] = from[a * stride + b];
          continue;
        }
        Quad q[4];
        VP_UNROLL
        for (int a = 0; a < 4; ++a) std::memcpy(q + a, from + (i + a) * stride + k, sizeof(Quad));
        transpose_quads(q);
        VP_UNROLL
        for (int b = 0; b < 4; ++b) std::memcpy(to + (k + b) * kPanel + i, q + b, sizeof(Quad));
      }
  }
};

// The whole of W in slices, for weights that meet many blocks of rows. Null if it is not kept.
struct PackedWeights {
  float* data;

  static Index floats_for(const AffineProblem& p) {
    return blocks_of(p.outputs, kPanel) * Slice::floats_for(p, p.inputs);
  }

  Slice slice(const AffineProblem& p, Index output, Index input) const {
    const Index offset = output / kPanel * Slice::floats_for(p, p.inputs) + Slice::floats_for(p, input);
    return {data + offset, input, smaller(kSliceDepth, p.inputs - input)};
  }

  // The team must wait before using them.
  void fill(const AffineProblem& p, Team team) const {
    const Range outputs = team.share(p.outputs, kPanel);
    for (Index output = outputs.begin; output < outputs.end; output += kPanel)
      for (Index input = 0; input < p.inputs; input += kSliceDepth) slice(p, output, input).fill(p, output);
  }
};

// Adds to `sums`, which is [row][kPanel], the products of some rows of one operand with a slice.
template <bool in_pairs, int rows, int vectors>
void multiply_panel(const float* panel, Index depth, const float* x, Index stride, float* sums) {
  Real total[rows][vectors] = {};
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k, panel += kPanel) {
    Real w[vectors];
    VP_UNROLL
    for (int j = 0; j < vectors; ++j) w[j] = load(panel + j * kLanes);
    VP_UNROLL
    for (int r = 0; r < rows; ++r) {
      unsigned bits;  // a pair of bfloat16 must not pass through arithmetic
      std::memcpy(&bits, x + r * stride + k, sizeof bits);
      const Real value = (Real)(Words{} + bits);
      VP_UNROLL
      for (int j = 0; j < vectors; ++j) {
        total[r][j] = in_pairs ? add_pair_products(total[r][j], w[j], value) : total[r][j] + w[j] * value;
#ifdef __AVX2__
        asm volatile("" : "+v"(total[r][j]) : : "memory");  // loads that GCC hoists would spill the sums
#endif
      }
    }
  }
  VP_UNROLL
  for (int r = 0; r < rows; ++r) {
    VP_UNROLL
    for (int j = 0; j < vectors; ++j) store(sums + r * kPanel + j * kLanes, load(sums + r * kPanel + j * kLanes) + total[r][j]);
  }
}

template <bool in_pairs, int most_rows = kPanelRows, int most_vectors = kPanelVectors>
auto panel_multiplier(Index rows, Index vectors) -> decltype(&multiply_panel<false, 1, 1>) {
  if constexpr (most_rows > 4)
    if (rows < most_rows) return panel_multiplier<in_pairs, most_rows - 1, most_vectors>(rows, vectors);
  if constexpr (most_vectors > 1)
    if (2 * vectors <= most_vectors) return panel_multiplier<in_pairs, most_rows, most_vectors / 2>(rows, vectors);
  return multiply_panel<in_pairs, most_rows, most_vectors>;
}

// One thread's work area, for a block of rows at a time.
struct Block {
  static constexpr Index kSpareRows = 3;  // the least that is multiplied at once is four rows
  Operands x;
  float *sums, *lifts, *spare_slice;  // sums is [operand][row][kPanel]
  Index most_rows;

  static Index rows_for(const AffineProblem& p, bool is_packed) {
    const Index fitting = (is_packed ? 1 << 14 : 1 << 18) / (p.inputs + 1), least = is_packed ? 24 : 48;
    return smaller(p.rows, fitting < least ? least : smaller(fitting, kMostBlockRows));
  }
  static Index floats_for(const AffineProblem& p, Index most_rows) {
    const Index rows = most_rows + kSpareRows;
    return Operands::floats_for(rows, p.inputs) + (Operands::count + 1) * rows * kPanel +
           Slice::floats_for(p, smaller(kSliceDepth, p.inputs));
  }

  Block(const AffineProblem& p, Index most_rows, float* scratch) : most_rows(most_rows) {
    const Index rows = most_rows + kSpareRows;
    x = {scratch, Operands::stride_for(p.inputs)};
    sums = scratch + Operands::floats_for(rows, p.inputs);
    lifts = sums + Operands::count * rows * kPanel;
    spare_slice = lifts + rows * kPanel;
  }

  float* sums_of(int operand, Index row = 0) const { return sums + (operand * (most_rows + kSpareRows) + row) * kPanel; }

  template <class Rows>
  void prepare(const AffineProblem& p, const Rows& source, Range rows) const {
    const Index count = rows.end - rows.begin;
    for (Index row = 0; row < count; ++row) {
      source(p, rows.begin + row, x.at(row, 0), x.stride);
      const bool in_pairs = is_uncertain(p) && p.bfloat16;
      const float lift = in_pairs ? lift_for(x.at(row, Operands::var), p.inputs) : 1.f;
      lifts[row] = lift;
      if (in_pairs) narrow_row(x.at(row, Operands::var), p.inputs, [&](Words) { return lift; });
      if (is_correlated(p) && is_narrow(p, Operands::std))
        narrow_row(x.at(row, Operands::std), p.inputs, [](Words k) { return reciprocal(dither(k)); });
    }
    if (count < 4 || count == 7) std::memset(x.at(count, 0), 0, Operands::floats_for(kSpareRows, p.inputs) * sizeof(float));
  }

  void multiply(const AffineProblem& p, Slice slice, int operand, Index rows, Index vectors) const {
    const bool in_pairs = is_narrow(p, operand);
    const Index tiles = blocks_of(rows, kPanelRows), depth = in_pairs ? blocks_of(slice.depth, 2) : slice.depth;
    for (Index tile = 0, row = 0; tile < tiles; ++tile) {
      const Index count = blocks_of(rows - row, tiles - tile);
      const auto product = in_pairs ? panel_multiplier<true>(count, vectors) : panel_multiplier<false>(count, vectors);
      const float* from = x.at(row, operand) + slice.first_input / (1 + in_pairs);
      product(slice.at(operand), depth, from, Operands::count * x.stride, sums_of(operand, row));
      row += count;
    }
  }

  // Adds the biases to one panel's sums, and writes what is wanted.
  void finish(const AffineProblem p, Range rows, Range outputs) const {
    const Index plane = p.rows * p.outputs;
    for (Index n = outputs.begin; n < outputs.end; n += kLanes) {
      const Index left = outputs.end - n;
      const Real bias = p.bias ? load(floats(p.bias) + n, left) : Real{};
      const Real bias_var = p.bias_var ? load(p.bias_var + n, left) : Real{};
      for (Index row = 0, at = rows.begin * p.outputs + n; row < rows.end - rows.begin; ++row, at += p.outputs) {
        const auto sum = [&](int j) { return is_used(p, j) ? load(sums_of(j, row) + n - outputs.begin) : Real{}; };
        const Real independent = sum(Operands::var) * (1.f / lifts[row]) + sum(Operands::second) + bias_var;
        const Planes planes = {sum(Operands::mean) + bias, independent, sum(Operands::std)};
        if (p.planes) {
          store(p.planes + at, planes.centre, left);
          store(p.planes + plane + at, planes.independent, left);
          store(p.planes + 2 * plane + at, planes.spread, left);
        }
        if (p.out_mean) {
          const Gaussian y = planes.moments(p.rho);
          store(floats(p.out_mean) + at, y.mean, left);
          store(p.out_var + at, y.var, left);
        }
      }
    }
  }

  void solve(const AffineProblem& p, PackedWeights packed, Range rows, Range outputs) const {
    const Index count = rows.end - rows.begin;
    for (Index output = outputs.begin; output < outputs.end; output += kPanel) {
      const Index end = smaller(output + kPanel, outputs.end);
      for (int j = 0; j < Operands::count; ++j)
        if (is_used(p, j)) std::memset(sums_of(j), 0, (count + kSpareRows) * kPanel * sizeof(float));
      for (Index input = 0; input < p.inputs; input += kSliceDepth) {
        Slice slice = {spare_slice, input, smaller(kSliceDepth, p.inputs - input)};
        if (packed.data) slice = packed.slice(p, output, input);
        else slice.fill(p, output);
        for (int j = 0; j < Operands::count; ++j)
          if (is_used(p, j)) multiply(p, slice, j, count, blocks_of(end - output, kLanes));
      }
      finish(p, rows, {output, end});
    }
    if (!p.out_mean || p.activation.function == Function::identity) return;
    const ActivationProblem in_place = {0, p.activation, p.out_mean, p.out_var, nullptr, nullptr, p.out_mean, p.out_var};
    const Index run = outputs.end - outputs.begin == p.outputs ? count : 1;  // rows that are neighbours in memory
    for (Index row = rows.begin; row < rows.end; row += run)
      activate_range<false>(in_place, {row * p.outputs + outputs.begin, (row + run - 1) * p.outputs + outputs.end});
  }
};

// Into how many parts the team cuts the outputs. Each part prepares the rows again, and each part of
// the rows reads W again, so the rectangles should be about square.
inline int output_parts(const AffineProblem& p, int team_size) {
  int best = 1;
  const auto cost = [&](int parts) {
    const Index rows = blocks_of(p.rows, team_size / parts), outputs = kPanel * blocks_of(p.outputs, kPanel * parts);
    return (rows + 8) * (outputs + 16);
  };
  for (int parts = 2; parts <= team_size; ++parts)
    if (team_size % parts == 0 && cost(parts) < cost(best)) best = parts;
  return best;
}

// Solves this thread's rectangle.
template <class Rows>
void solve_by_panels(const AffineProblem& p, const Rows& source, PackedWeights packed, Block block, Team team) {
  const int parts = output_parts(p, team.size);
  const Range outputs = Team{team.member % parts, parts}.share(p.outputs, kPanel);
  const Range own = Team{team.member / parts, team.size / parts}.share(p.rows);
  for (Index first = own.begin; first < own.end && outputs.begin < outputs.end;) {
    const Index even = blocks_of(own.end - first, blocks_of(own.end - first, block.most_rows));
    const Range rows = {first, first + even};
    block.prepare(p, source, rows);
    block.solve(p, packed, rows, outputs);
    first = rows.end;
  }
}

template <class Rows>
void affine_by_panels(const AffineProblem& p, const Rows& source, const Placement& placement) {
  const bool is_packed = p.inputs * p.outputs <= kMostCachedWeights;
  const Index most_rows = Block::rows_for(p, is_packed), each = Block::floats_for(p, most_rows);
  const Index shared = is_packed ? PackedWeights::floats_for(p) : 0;
  const Scratch scratch(shared + placement.threads * each);
  run_team(placement, 2. * p.rows * p.inputs * p.outputs, [&](Team team) {
    const PackedWeights packed = {is_packed ? scratch.data : nullptr};
    if (packed.data) packed.fill(p, team), team.wait();
    solve_by_panels(p, source, packed, Block(p, most_rows, scratch.data + shared + team.member * each), team);
  });
}

void convolution(const ConvolutionProblem& p, const Placement& placement) {
  affine_by_panels(p.affine, WindowRows{p}, placement);
}

}  // namespace
}  // namespace vp
