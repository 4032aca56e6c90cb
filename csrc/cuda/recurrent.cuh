// A step of an LSTM or GRU, and the backward pass of any cell's.
#pragma once

#include "affine.cuh"
// After affine.cuh, which defines Real.
#include "../cells.h"

namespace vp {
namespace {

// Where one step's rows start in the packed output. Rows that the previous step had read h from its
// output; the others have not started yet and read the first state.
struct StepRows {
  Index offset, rows, previous_offset, previous_rows;
};

// A warp makes one unit. A GRU's four slots are r, z, and n's parts from h and from x.
template <class T, int count, int tile>
__global__ void __launch_bounds__(kThreads, 1) step_kernel(StepsProblem p, StepRows step, Index tasks) {
  const int lane = threadIdx.x % kWarp, slot = lane % kOutputs;
  const bool is_gru = p.cell == Cell::gru;
  const float rho = rho_of(p);
  for (Index index = thread_index() / kWarp; index < tasks; index += thread_count() / kWarp) {
    const WarpTask task = warp_task<tile>(index, step.rows);
    const auto column_of = [&](int i) { return (is_gru && i == 3 ? 2 : i) * p.hidden + task.group; };
    Index offsets[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i) offsets[i] = column_of(i) * p.hidden;
    const auto row_at = [&](int r) {
      const Index row = task.first_row + r;
      const bool running = row < step.previous_rows;
      const Index start = (running ? step.previous_offset + row : row) * p.hidden;
      return InputRow<T>{static_cast<const T*>(running ? p.out_mean : p.h_mean) + start,
                         (running ? p.out_var : p.h_var) + start};
    };
    Planes planes = warp_planes<T, count, tile, false>(static_cast<const T*>(p.weight), nullptr, offsets, row_at,
                                                       task.rows, p.hidden, rho, p.dropout);
    const bool active = lane / kOutputs < task.rows;
    const Index row = task.first_row + lane / kOutputs, plane = p.rows * p.gates;
    if (p.bias) planes.centre += load<T>(p.bias, column_of(slot));
    if (is_gru && slot == 3) planes = {};
    if (active && !(is_gru && slot == 2)) {
      const float* from_x = p.planes + (step.offset + row) * p.gates + column_of(slot);
      planes = planes + Planes{from_x[0], from_x[plane], from_x[2 * plane]};
    }
    const Gaussian mine = planes.moments(rho);
    Gaussian gates[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i)  // the lane of slot 0 receives them in order
      gates[i] = {__shfl_xor_sync(0xffffffffu, mine.mean, i), __shfl_xor_sync(0xffffffffu, mine.var, i)};
    if (!active || slot != 0) continue;
    const Index at = row * p.hidden + task.group, out = step.offset * p.hidden + at;
    Gaussian h;
    if (is_gru) {
      const InputRow<T> old = row_at(lane / kOutputs);
      h = gru_update(p.gate, gates[0], gates[1], gates[3], gates[2], {float(old.mean[task.group]), old.var[task.group]});
    } else {
      Gaussian c = row < step.previous_rows ? Gaussian{p.last_c_mean[at], p.last_c_var[at]} : Gaussian{p.c_mean[at], p.c_var[at]};
      h = lstm_update(p.gate, gates, c);
      p.last_c_mean[at] = c.mean, p.last_c_var[at] = c.var;
      if (p.out_c_mean) p.out_c_mean[out] = c.mean, p.out_c_var[out] = c.var;
    }
    store<T>(p.last_h_mean, at, h.mean), store<T>(p.out_mean, out, h.mean);
    p.last_h_var[at] = p.out_var[out] = h.var;
  }
}

struct Elements {
  VP_INLINE Real read(const float* from, Index i) const { return from[i]; }
  VP_INLINE Real read(Array from, Index i) const { return load(from, i); }
  VP_INLINE void write(float* to, Index i, Real x) const { to[i] = x; }
  VP_INLINE void write(Array to, Index i, Real x) const { store(to, i, x); }
};

__global__ void __launch_bounds__(kThreads) cell_backward_kernel(CellBackwardProblem p) {
  for (Index i = thread_index(); i < p.rows * p.hidden; i += thread_count())
    step_backward(p, rho_of(p), i / p.hidden, i % p.hidden, Elements{});
}

}  // namespace
}  // namespace vp
