// Device code: `Real` as a float, and the kernels.
#pragma once

#include VP_CUDA_RUNTIME

#define VP_INLINE __device__ __forceinline__

namespace vp {
namespace {

using Real = float;
VP_INLINE Real splat(float x) { return x; }
VP_INLINE Real root(Real x) { return sqrtf(x); }
VP_INLINE Real magnitude(Real x) { return fabsf(x); }
VP_INLINE Real exponential(Real x) { return expf(x); }
VP_INLINE Real power_of_two(Real x) { return exp2f(x); }
VP_INLINE Real capped(Real x, float cap) { return cap < x ? cap : x; }
VP_INLINE bool any(bool condition) { return condition; }

}  // namespace
}  // namespace vp

#include "../moments.h"

namespace vp {
namespace {

constexpr int kWarp = 32, kThreads = 128;
constexpr int kOutputs = 4;  // rows of W per warp: neighbouring outputs, or one unit's four gates

// Every kernel loops over a flat grid with 64-bit indices, so no size is too large for it.
VP_INLINE Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
VP_INLINE Index thread_count() { return Index(gridDim.x) * blockDim.x; }

// `count` neighbours moved as one access of up to 16 bytes.
template <class T, int count>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Pack {
  T at[count];
};

template <int count, class T>
VP_INLINE Pack<T, count> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, count>*>(from);
}

template <class T, int count, bool backward>
__global__ void __launch_bounds__(kThreads) activation_kernel(ActivationProblem p) {
  for (Index i = thread_index() * count; i < p.size; i += thread_count() * count) {
    auto mean = load_pack<count>(static_cast<const T*>(p.mean) + i), grad_mean = mean;
    auto var = load_pack<count>(p.var + i), grad_var = var;
    if (backward) {
      grad_mean = load_pack<count>(static_cast<const T*>(p.grad_mean) + i);
      grad_var = load_pack<count>(p.grad_var + i);
    }
    VP_UNROLL
    for (int j = 0; j < count; ++j) {
      const Gaussian x = {float(mean.at[j]), var.at[j]}, grad = {float(grad_mean.at[j]), grad_var.at[j]};
      const Gaussian y = backward ? activate_backward(p.activation, x, grad) : activate(p.activation, x);
      mean.at[j] = T(y.mean), var.at[j] = y.var;
    }
    *reinterpret_cast<Pack<T, count>*>(static_cast<T*>(p.out_mean) + i) = mean;
    *reinterpret_cast<Pack<float, count>*>(p.out_var + i) = var;
  }
}

template <class T>
struct InputRow {
  const T* mean;
  const float* var;  // null: certain
};

VP_INLINE float warp_total(float x) {
  VP_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(0xffffffffu, x, distance);
  return x;
}

// One warp multiplies four rows of W with up to `tile` input rows, `count` columns per lane and
// step. Lane r · 4 + i returns the planes of input row r and weight row i.
template <class T, int count, int tile, class RowAt>
VP_INLINE Planes warp_planes(const T* const (&weights)[kOutputs], RowAt row_at, int rows, Index inputs, float rho,
                             float dropout) {
  const int lane = threadIdx.x % kWarp;
  Planes sums[tile][kOutputs] = {};
  for (Index k = lane * count; k < inputs; k += kWarp * count) {
    Pack<T, count> w[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i) w[i] = load_pack<count>(weights[i] + k);
    VP_UNROLL
    for (int r = 0; r < tile; ++r) {
      if (r >= rows) break;
      const InputRow<T> row = row_at(r);
      const auto means = load_pack<count>(row.mean + k);
      const auto vars = row.var ? load_pack<count>(row.var + k) : Pack<float, count>{};
      VP_UNROLL
      for (int j = 0; j < count; ++j) {
        const float m = float(means.at[j]), v = dropout_variance(m, vars.at[j], dropout);
        const float s = rho > 0.f ? root(v) : 0.f;
        VP_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          const float weight = float(w[i].at[j]);
          sums[r][i] = sums[r][i] + Planes{weight * m, weight * weight * v, magnitude(weight) * s};
        }
      }
    }
  }
  Planes mine = {};
  VP_UNROLL
  for (int r = 0; r < tile; ++r) {
    if (r >= rows) break;
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      const Planes total = {warp_total(sums[r][i].centre), (1.f - rho) * warp_total(sums[r][i].independent),
                            warp_total(sums[r][i].spread)};
      if (lane == r * kOutputs + i) mine = total;
    }
  }
  return mine;
}

// Warps that share rows of W are neighbours, so a batch of several tiles finds those rows in L2.
struct WarpTask {
  Index group, first_row;
  int rows;
};

template <int tile>
VP_INLINE WarpTask warp_task(Index task, Index rows) {
  const Index tiles = (rows + tile - 1) / tile, first_row = task % tiles * tile;
  return {task / tiles, first_row, int(rows - first_row < tile ? rows - first_row : tile)};
}

template <class T, int count, int tile>
__global__ void __launch_bounds__(kThreads, 1) affine_kernel(AffineProblem p, Index tasks) {
  const int lane = threadIdx.x % kWarp;
  for (Index index = thread_index() / kWarp; index < tasks; index += thread_count() / kWarp) {
    const WarpTask task = warp_task<tile>(index, p.rows);
    const T* weights[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      const Index output = task.group * kOutputs + i;
      weights[i] = static_cast<const T*>(p.weight) + (output < p.outputs ? output : p.outputs - 1) * p.inputs;
    }
    const auto row_at = [&](int r) {
      const Index start = (task.first_row + r) * p.inputs;
      return InputRow<T>{static_cast<const T*>(p.mean) + start, p.var ? p.var + start : nullptr};
    };
    Planes planes = warp_planes<T, count, tile>(weights, row_at, task.rows, p.inputs, p.rho, p.dropout);
    const Index output = task.group * kOutputs + lane % kOutputs;
    if (lane / kOutputs >= task.rows || output >= p.outputs) continue;
    if (p.bias) planes.centre += float(static_cast<const T*>(p.bias)[output]);
    const Index at = (task.first_row + lane / kOutputs) * p.outputs + output, plane = p.rows * p.outputs;
    if (p.planes)
      p.planes[at] = planes.centre, p.planes[plane + at] = planes.independent, p.planes[2 * plane + at] = planes.spread;
    if (p.out_mean) {
      const Gaussian y = activate(p.activation, planes.moments(p.rho));
      static_cast<T*>(p.out_mean)[at] = T(y.mean), p.out_var[at] = y.var;
    }
  }
}

// Where one step's rows start in the packed output. Rows that the previous step had read h from its
// output; the others have not started yet and read the first state.
struct StepRows {
  Index offset, rows, previous_offset, previous_rows;
};

template <class T, int count, int tile>
__global__ void __launch_bounds__(kThreads, 1) lstm_kernel(StepsProblem p, StepRows step, Index tasks) {
  const int lane = threadIdx.x % kWarp, gate = lane % kOutputs;
  for (Index index = thread_index() / kWarp; index < tasks; index += thread_count() / kWarp) {
    const WarpTask task = warp_task<tile>(index, step.rows);
    const T* weights[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i) weights[i] = static_cast<const T*>(p.weight) + (i * p.hidden + task.group) * p.hidden;
    const auto row_at = [&](int r) {
      const Index row = task.first_row + r;
      const bool running = row < step.previous_rows;
      const Index start = (running ? step.previous_offset + row : row) * p.hidden;
      return InputRow<T>{static_cast<const T*>(running ? p.out_mean : p.first_mean) + start,
                         (running ? p.out_var : p.first_var) + start};
    };
    Planes planes = warp_planes<T, count, tile>(weights, row_at, task.rows, p.hidden, p.rho, p.dropout);
    const bool active = lane / kOutputs < task.rows;
    const Index row = task.first_row + lane / kOutputs, column = gate * p.hidden + task.group;
    if (active) {
      const float* from_x = p.planes + (step.offset + row) * kOutputs * p.hidden + column;
      const Index plane = p.rows * kOutputs * p.hidden;
      planes = planes + Planes{from_x[0], from_x[plane], from_x[2 * plane]};
      if (p.bias) planes.centre += float(static_cast<const T*>(p.bias)[column]);
    }
    const Gaussian mine = planes.moments(p.rho);
    Gaussian gates[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i)  // the lane of gate 0 receives them in order
      gates[i] = {__shfl_xor_sync(0xffffffffu, mine.mean, i), __shfl_xor_sync(0xffffffffu, mine.var, i)};
    if (!active || gate != 0) continue;
    const Index at = row * p.hidden + task.group, out = step.offset * p.hidden + at;
    Gaussian c = {p.c_mean[at], p.c_var[at]};
    const Gaussian h = lstm_update(p.gate, gates, c);
    p.c_mean[at] = c.mean, p.c_var[at] = c.var;
    static_cast<T*>(p.h_mean)[at] = static_cast<T*>(p.out_mean)[out] = T(h.mean);
    p.h_var[at] = p.out_var[out] = h.var;
  }
}

}  // namespace
}  // namespace vp
