// The time loop of an LSTM, GRU or Elman layer, inside one team of threads.
#pragma once

#include "affine.h"

namespace vp {
namespace {

inline Index gate_count(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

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
      Gaussian c = {load(p.c_mean + at, left), load(p.c_var + at, left)};
      h = lstm_update(p.gate, {joint(0), joint(1), joint(2), joint(3)}, c);
      store(p.c_mean + at, c.mean, left);
      store(p.c_var + at, c.var, left);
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
  const Index batch = p.batch_sizes[0], width = gate_count(p.cell) * p.hidden;
  const Scratch operands(Operands::floats_for(batch, p.width > p.hidden ? p.width : p.hidden));
  const Scratch planes(3 * batch * (width > p.width ? width : p.width));
  const Scratch unprojected(p.projection ? 2 * batch * p.hidden : 0);
  float* const new_mean = p.projection ? unprojected.data : floats(p.h_mean);
  float* const new_var = p.projection ? unprojected.data + batch * p.hidden : p.h_var;
  run_team(placement, 2. * batch * p.width * width, [&](Team team) {
    Index done = 0;
    for (Index step = 0; step < p.steps; ++step) {
      const Index rows = p.batch_sizes[p.reverse ? p.steps - 1 - step : step];
      const Index offset = p.reverse ? p.rows - done - rows : done;
      done += rows;
      const AffineProblem recurrent = {rows,     p.width, width,   p.rho,   p.dropout,   {},      p.h_mean, p.h_var,
                                       p.weight, p.bias,  nullptr, nullptr, planes.data, nullptr, nullptr};
      compute_planes(recurrent, operands.data, team);
      update_state(p, offset, recurrent, new_mean, new_var, team);
      if (p.projection) {
        const AffineProblem projection = {rows,     p.hidden, p.width,      p.projection_rho, 0.f,     {},
                                          new_mean, new_var,  p.projection, nullptr,          nullptr, nullptr,
                                          planes.data, p.h_mean, p.h_var};
        compute_planes(projection, operands.data, team);
        finish_planes(projection, team);
        team.wait();
      }
      if (p.out_mean == p.h_mean) continue;  // a single step's output is its state
      // The next write to h comes after the next step's barriers.
      const Range part = team.share(rows * p.width);
      const Index to = offset * p.width + part.begin, bytes = (part.end - part.begin) * sizeof(float);
      std::memcpy(floats(p.out_mean) + to, floats(p.h_mean) + part.begin, bytes);
      std::memcpy(p.out_var + to, p.h_var + part.begin, bytes);
    }
  });
}

}  // namespace
}  // namespace vp
