// The time loop of an LSTM, GRU or Elman layer, inside one team of threads.
#pragma once

#include "affine.h"
// After affine.h, which defines Real.
#include "../cells.h"

namespace vp {
namespace {

constexpr Index kLeastPackedRows = 64;

// Joins the planes of x and h for the step whose first packed row is `offset`, and writes the new h.
void update_state(const StepsProblem& p, Index offset, const AffineProblem& recurrent, float* h_mean, float* h_var,
                  Team team) {
  const Index width = recurrent.outputs, vectors = blocks_of(p.hidden, kLanes);
  const Range range = team.share(recurrent.rows * vectors);
  for (Index task = range.begin; task < range.end; ++task) {
    const Index row = task / vectors, unit = task % vectors * kLanes, left = p.hidden - unit;
    const Index at = row * p.hidden + unit;
    const auto from_x = [&](int gate) {
      return load_planes(p.planes + (offset + row) * width + gate * p.hidden + unit, p.rows * width, left);
    };
    const auto from_h = [&](int gate) {
      return load_planes(recurrent.planes + row * width + gate * p.hidden + unit, recurrent.rows * width, left);
    };
    const auto joint = [&](int gate) { return (from_x(gate) + from_h(gate)).moments(p.rho); };
    Gaussian h;
    if (p.cell == Cell::lstm) {
      Gaussian c = {load(p.last_c_mean + at, left), load(p.last_c_var + at, left)};
      h = lstm_update(p.gate, {joint(0), joint(1), joint(2), joint(3)}, c);
      store(p.last_c_mean + at, c.mean, left);
      store(p.last_c_var + at, c.var, left);
      if (p.out_c_mean) {
        store(p.out_c_mean + offset * p.hidden + at, c.mean, left);
        store(p.out_c_var + offset * p.hidden + at, c.var, left);
      }
    } else if (p.cell == Cell::gru) {
      h = gru_update(p.gate, joint(0), joint(1), from_x(2).moments(p.rho), from_h(2).moments(p.rho),
                     {load(h_mean + at, left), load(h_var + at, left)});
    } else {
      h = activate(p.cell == Cell::rnn_tanh ? Function::tanh : Function::relu, p.gate, joint(0));
    }
    store(h_mean + at, h.mean, left);
    store(h_var + at, h.var, left);
  }
  team.wait();
}

void steps(const StepsProblem& p, const Placement& placement) {
  if (p.rows == 0) return;
  const Index batch = p.batch, width = p.gates;
  std::memcpy(p.last_h_mean, p.h_mean, batch * p.width * sizeof(float));
  std::memcpy(p.last_h_var, p.h_var, batch * p.width * sizeof(float));
  if (p.cell == Cell::lstm) {
    std::memcpy(p.last_c_mean, p.c_mean, batch * p.hidden * sizeof(float));
    std::memcpy(p.last_c_var, p.c_var, batch * p.hidden * sizeof(float));
  }
  const Scratch operands(Operands::floats_for(batch, p.width > p.hidden ? p.width : p.hidden));
  const Scratch planes(3 * batch * (width > p.width ? width : p.width));
  const Scratch unprojected(p.projection ? 2 * batch * p.hidden : 0);
  float* const new_mean = p.projection ? unprojected.data : floats(p.last_h_mean);
  float* const new_var = p.projection ? unprojected.data + batch * p.hidden : p.last_h_var;
  AffineProblem whole = {batch, p.width, width, p.rho, p.dropout, {}, p.last_h_mean, p.last_h_var, p.weight, p.bias};
  whole.planes = planes.data, whole.bfloat16 = p.bfloat16;
  // Enough rows share one transposition of W.
  const bool by_panels = p.bfloat16 || (batch >= kPanelRows && p.rows >= kLeastPackedRows);
  const Index most_rows = Block::rows_for(whole, false), each = Block::floats_for(whole, most_rows);
  const Scratch weights(by_panels ? PackedWeights::floats_for(whole) : 0), blocks(by_panels ? placement.threads * each : 0);
  run_team(placement, 2. * batch * p.width * width, [&](Team team) {
    const PackedWeights packed = {weights.data};
    AffineProblem recurrent = whole;
    if (by_panels) packed.fill(recurrent, team), team.wait();
    Index done = 0;
    for (Index step = 0; step < p.steps; ++step) {
      const Index rows = p.batch_sizes[p.reverse ? p.steps - 1 - step : step];
      const Index offset = p.reverse ? p.rows - done - rows : done;
      done += rows;
      recurrent.rows = rows;
      if (by_panels) {
        solve_by_panels(recurrent, DenseRows{}, packed, Block(whole, most_rows, blocks.data + team.member * each), team);
        team.wait();
      } else {
        compute_planes(recurrent, operands.data, team);
      }
      update_state(p, offset, recurrent, new_mean, new_var, team);
      if (p.projection) {
        AffineProblem projection = {rows, p.hidden, p.width, p.projection_rho, 0.f, {}, new_mean, new_var, p.projection};
        projection.planes = planes.data, projection.out_mean = p.last_h_mean, projection.out_var = p.last_h_var;
        compute_planes(projection, operands.data, team);
        finish_planes(projection, team);
        team.wait();
      }
      // The next write to h comes after the next step's barriers.
      const Range part = team.share(rows * p.width);
      const Index to = offset * p.width + part.begin, bytes = (part.end - part.begin) * sizeof(float);
      std::memcpy(floats(p.out_mean) + to, floats(p.last_h_mean) + part.begin, bytes);
      std::memcpy(p.out_var + to, p.last_h_var + part.begin, bytes);
    }
  });
}

// The first `left` lanes of arrays.
struct Lanes {
  Index left;

  VP_INLINE Real read(const float* from, Index i) const { return load(from + i, left); }
  VP_INLINE Real read(Array from, Index i) const { return read(floats(from.data), i); }
  VP_INLINE void write(float* to, Index i, Real x) const { store(to + i, x, left); }
  VP_INLINE void write(Array to, Index i, Real x) const { write(floats(to.data), i, x); }
};

void cell_backward(const CellBackwardProblem& p, const Placement& placement) {
  run_team(placement, 64. * p.rows * p.gates, [&](Team team) {
    const Index vectors = blocks_of(p.hidden, kLanes);
    const Range range = team.share(p.rows * vectors);
    for (Index task = range.begin; task < range.end; ++task) {
      const Index unit = task % vectors * kLanes;
      step_backward(p, p.rho, task / vectors, unit, Lanes{p.hidden - unit});
    }
  });
}

}  // namespace
}  // namespace vp
