// The affine map for many rows and a small W, which is transposed once so that vectors run along the
// outputs. Sums then need no reduction across lanes, which for narrow inputs is most of the work.
#pragma once

#include "operands.h"

namespace vp {
namespace {

constexpr int kPanelVectors = kLanes == 16 ? 4 : 2, kPanelRows = 6;  // their sums fill the registers
constexpr Index kPanel = kPanelVectors * kLanes;
constexpr Index kMostPackedWeights = 1 << 17;  // W and what derives from it stay in L2
constexpr Index kLeastPackedRows = 24;         // over which the transposition is shared

// W, W² and |W|, each as [panel][input][kPanel outputs], padded with zeros.
struct PackedWeights {
  float* data;

  static Index plane(Index inputs, Index outputs) { return blocks_of(outputs, kPanel) * kPanel * inputs; }

  // 0 where packing does not pay. `rows` counts all that will meet these weights.
  static Index floats_for(Index rows, Index inputs, Index outputs) {
    const bool pays = rows >= kLeastPackedRows && 2 * outputs >= kPanel && inputs * outputs <= kMostPackedWeights;
    return pays ? 3 * plane(inputs, outputs) : 0;
  }

  // The team must wait before using them.
  void fill(const AffineProblem p, Team team) const {
    const Range panels = team.share(blocks_of(p.outputs, kPanel));
    const Index size = plane(p.inputs, p.outputs);
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      float* const to = data + panel * p.inputs * kPanel;
      const float* const from = floats(p.weight) + panel * kPanel * p.inputs;
      const Index count = smaller(kPanel, p.outputs - panel * kPanel);
      if (count < kPanel) std::memset(to, 0, p.inputs * kPanel * sizeof(float));
      transpose(from, p.inputs, to, kPanel, count, p.inputs);
      for (Index i = 0; i < p.inputs * kPanel && is_uncertain(p); i += kLanes) {
        const Real w = load(to + i);
        store(to + size + i, w * w);
        if (is_correlated(p)) store(to + 2 * size + i, magnitude(w));
      }
    }
  }

  // In 4 × 4 blocks, which every instruction set shuffles in registers.
  static void transpose(const float* from, Index stride, float* to, Index to_stride, Index rows, Index columns) {
    for (Index i = 0; i < rows; i += 4)
      for (Index j = 0; j < columns; j += 4) {
        if (i + 4 > rows || j + 4 > columns) {
          for (Index a = i; a < smaller(i + 4, rows); ++a)
            for (Index b = j; b < smaller(j + 4, columns); ++b) to[b * to_stride + a] = from[a * stride + b];
          continue;
        }
        Quad q[4];
        VP_UNROLL
        for (int a = 0; a < 4; ++a) std::memcpy(q + a, from + (i + a) * stride + j, sizeof(Quad));
        VP_UNROLL
        for (int b = 0; b < 4; ++b) {
          const Quad column = {q[0][b], q[1][b], q[2][b], q[3][b]};
          std::memcpy(to + (j + b) * to_stride + i, &column, sizeof column);
        }
      }
  }
};

// Missing rows repeat the last, and are not stored. `start` may be null.
void multiply_panel(const float* panel, Index depth, const float* x, Index stride, Index rows, const float* start,
                    float* out, Index out_stride, Index outputs) {
  const auto left = [&](int j) { return outputs > j * kLanes ? outputs - j * kLanes : 0; };
  Real sums[kPanelRows][kPanelVectors] = {};
  const float* row[kPanelRows];
  VP_UNROLL
  for (int r = 0; r < kPanelRows; ++r) row[r] = x + smaller(r, rows - 1) * stride;
  for (Index k = 0; k < depth; ++k, panel += kPanel) {
    Real w[kPanelVectors];
    VP_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) w[j] = load(panel + j * kLanes);
    VP_UNROLL
    for (int r = 0; r < kPanelRows; ++r) {
      const Real value = splat(row[r][k]);
      VP_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) sums[r][j] += w[j] * value;
    }
  }
  VP_UNROLL
  for (int j = 0; j < kPanelVectors; ++j) {
    const Real offset = start ? load(start + j * kLanes, left(j)) : Real{};
    VP_UNROLL
    for (int r = 0; r < kPanelRows; ++r)
      if (r < rows) store(out + r * out_stride + j * kLanes, sums[r][j] + offset, left(j));
  }
}

// Fills these rows of p.planes. Each thread has its own, so none waits for another.
void packed_planes(const AffineProblem p, PackedWeights weights, Operands x, Range all) {
  constexpr Index kBlock = 8 * kPanelRows;  // whose operands stay in cache while the panels pass by
  const int products = 1 + is_uncertain(p) + is_correlated(p);
  const float* starts[3] = {floats(p.bias), p.bias_var, nullptr};
  for (Index first = all.begin; first < all.end; first += kBlock) {
    const Range rows = {first, smaller(first + kBlock, all.end)};
    const Operands own = {x.at(all.begin, 0), x.stride, first};
    prepare_operands(p, own, rows);
    for (int j = 0; j < 3; ++j)
      for (Index n = 0; n < p.outputs; n += kPanel)
        for (Index row = rows.begin; row < rows.end; row += kPanelRows)
          multiply_panel(weights.data + j * PackedWeights::plane(p.inputs, p.outputs) + n * p.inputs,
                         j < products ? p.inputs : 0, own.at(row, j), Operands::count * x.stride,
                         smaller(kPanelRows, rows.end - row), starts[j] ? starts[j] + n : nullptr,
                         p.planes + (j * p.rows + row) * p.outputs + n, p.outputs, p.outputs - n);
  }
}

}  // namespace
}  // namespace vp
