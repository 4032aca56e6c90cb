// The affine map: by warps, around the vendor's products, and backward.
#pragma once

#include "device.cuh"

namespace vp {
namespace {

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
// `noise` is null, or the weights' variances at the same offsets.
template <class T, int count, int tile, bool gaussian, class RowAt>
VP_INLINE Planes warp_planes(const T* weight, const float* noise, const Index (&offsets)[kOutputs], RowAt row_at,
                             int rows, Index inputs, float rho, float dropout) {
  const int lane = threadIdx.x % kWarp;
  Planes sums[tile][kOutputs] = {};
  for (Index k = lane * count; k < inputs; k += kWarp * count) {
    Pack<T, count> w[kOutputs];
    Pack<float, count> w_var[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      w[i] = load_pack<count>(weight + offsets[i] + k);
      if constexpr (gaussian) w_var[i] = load_pack<count>(noise + offsets[i] + k);
    }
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
          const float x = float(w[i].at[j]);
          sums[r][i] = sums[r][i] + Planes{x * m, x * x * ((1.f - rho) * v), magnitude(x) * s};
          if constexpr (gaussian) sums[r][i].independent += w_var[i].at[j] * (m * m + v);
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
      const Planes total = {warp_total(sums[r][i].centre), warp_total(sums[r][i].independent),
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

// Adds the biases, and writes what is wanted.
template <class T>
VP_INLINE void finish_output(const AffineProblem& p, Planes planes, Index at, Index output, float rho) {
  if (p.bias) planes.centre += load<T>(p.bias, output);
  if (p.bias_var) planes.independent += p.bias_var[output];
  const Index plane = p.rows * p.outputs;
  if (p.planes)
    p.planes[at] = planes.centre, p.planes[plane + at] = planes.independent, p.planes[2 * plane + at] = planes.spread;
  if (p.out_mean) {
    const Gaussian y = activate(p.activation, planes.moments(rho));
    store<T>(p.out_mean, at, y.mean), p.out_var[at] = y.var;
  }
}

template <class T, int count, int tile, bool gaussian>
__global__ void __launch_bounds__(kThreads, 1) affine_kernel(AffineProblem p, Index tasks) {
  const int lane = threadIdx.x % kWarp;
  const float rho = rho_of(p);
  for (Index index = thread_index() / kWarp; index < tasks; index += thread_count() / kWarp) {
    const WarpTask task = warp_task<tile>(index, p.rows);
    Index offsets[kOutputs];
    VP_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      const Index output = task.group * kOutputs + i;
      offsets[i] = (output < p.outputs ? output : p.outputs - 1) * p.inputs;
    }
    const auto row_at = [&](int r) {
      const Index start = (task.first_row + r) * p.inputs;
      return InputRow<T>{static_cast<const T*>(p.mean) + start, p.var ? p.var + start : nullptr};
    };
    const Planes planes = warp_planes<T, count, tile, gaussian>(static_cast<const T*>(p.weight), p.weight_var, offsets,
                                                                row_at, task.rows, p.inputs, rho, p.dropout);
    const Index output = task.group * kOutputs + lane % kOutputs;
    if (lane / kOutputs < task.rows && output < p.outputs)
      finish_output<T>(p, planes, (task.first_row + lane / kOutputs) * p.outputs + output, output, rho);
  }
}

// The rows of x, then those of W, `count` columns per thread.
template <class T, class Wide, int count>
__global__ void __launch_bounds__(kThreads) operands_kernel(StagedProblem staged) {
  const AffineProblem& p = staged.affine;
  const bool uncertain = p.var || p.dropout > 0.f;
  const float rho = rho_of(p);
  for (Index i = thread_index() * count; i < (p.rows + p.outputs) * p.inputs; i += thread_count() * count) {
    const bool is_x = i < p.rows * p.inputs;
    const Index at = is_x ? i : i - p.rows * p.inputs;
    const float* const variances = is_x ? p.var : p.weight_var;
    const auto means = load_pack<count>(static_cast<const T*>(is_x ? p.mean : p.weight) + at);
    const auto vars = variances ? load_pack<count>(variances + at) : Pack<float, count>{};
    Pack<Wide, count> squared, noise, spread, remainder;
    VP_UNROLL
    for (int j = 0; j < count; ++j) {
      const float m = float(means.at[j]), v = is_x ? dropout_variance(m, vars.at[j], p.dropout) : vars.at[j];
      squared.at[j] = Wide(is_x ? (1.f - rho) * v : m * m);
      noise.at[j] = Wide(is_x ? m * m + v : v);
      spread.at[j] = Wide(is_x ? root(v) : magnitude(m));
      const float lost = root(v) - float(spread.at[j]);  // NaN for an infinite variance
      remainder.at[j] = is_x ? Wide(lost == lost ? lost : 0.f) : spread.at[j];
    }
    Wide* to = static_cast<Wide*>(is_x ? staged.x_operands : staged.w_operands) + at / p.inputs * staged.columns + at % p.inputs;
    const auto append = [&](Pack<Wide, count> values) { *reinterpret_cast<Pack<Wide, count>*>(to) = values, to += p.inputs; };
    if (uncertain) append(squared);
    if (p.weight_var) append(noise);
    if (uncertain && p.rho > 0.f) append(spread);
    if (uncertain && p.rho > 0.f && p.bfloat16) append(remainder);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) finish_kernel(StagedProblem staged) {
  const AffineProblem& p = staged.affine;
  const bool correlated = (p.var || p.dropout > 0.f) && p.rho > 0.f && staged.columns;
  const Index plane = p.rows * p.outputs;
  for (Index at = thread_index(); at < plane; at += thread_count()) {
    const Planes planes = {staged.parts[at], staged.columns ? staged.parts[plane + at] : 0.f,
                           correlated ? staged.parts[2 * plane + at] : 0.f};
    finish_output<T>(p, planes, at, at % p.outputs, rho_of(p));
  }
}

// A thread for each element of x, of W and of the bias. For few rows, where launches cost the most.
template <class T>
__global__ void __launch_bounds__(kThreads) affine_backward_kernel(AffineBackwardProblem p) {
  const float rho = rho_of(p);
  const bool uncertain = p.var || p.dropout > 0.f;
  const auto by_planes = [&](Index row, Index output) {
    const Index at = row * p.outputs + output;
    const float by_var = uncertain ? p.grad_var[at] : 0.f;
    return Planes{p.grad_mean[at], (1.f - rho) * by_var, rho > 0.f ? 2.f * rho * by_var * p.spread[at] : 0.f};
  };
  const auto input = [&](Index at) {
    const float m = load<T>(p.mean, at);
    return Gaussian{m, dropout_variance(m, p.var ? p.var[at] : 0.f, p.dropout)};
  };
  const Index x_size = p.rows * p.inputs, w_size = p.outputs * p.inputs;
  for (Index i = thread_index(); i < x_size + w_size + p.outputs; i += thread_count()) {
    Planes sums = {};
    if (i < x_size) {
      if (!p.to_mean && !p.to_var) continue;
      for (Index output = 0; output < p.outputs; ++output) {
        const float w = load<T>(p.weight, output * p.inputs + i % p.inputs);
        const Planes by = by_planes(i / p.inputs, output);
        sums = sums + Planes{w * by.centre, w * w * by.independent, magnitude(w) * by.spread};
      }
      const Gaussian x = input(i);
      const float to_v = (sums.independent + (x.var == 0.f ? 0.f : 0.5f * sums.spread / root(x.var))) / (1.f - p.dropout);
      if (p.to_mean) store<T>(p.to_mean, i, sums.centre + (p.dropout > 0.f ? 2.f * p.dropout * x.mean * to_v : 0.f));
      if (p.to_var) p.to_var[i] = to_v;
    } else if (const Index at = i - x_size; at < w_size) {
      if (!p.to_weight) continue;
      for (Index row = 0; row < p.rows; ++row) {
        const Gaussian x = input(row * p.inputs + at % p.inputs);
        const Planes by = by_planes(row, at / p.inputs);
        sums = sums + Planes{by.centre * x.mean, by.independent * x.var, by.spread * root(x.var)};
      }
      const float w = load<T>(p.weight, at);
      store<T>(p.to_weight, at, sums.centre + 2.f * w * sums.independent + float((w > 0.f) - (w < 0.f)) * sums.spread);
    } else if (p.to_bias) {
      for (Index row = 0; row < p.rows; ++row) sums.centre += p.grad_mean[row * p.outputs + at - w_size];
      store<T>(p.to_bias, at - w_size, sums.centre);
    }
  }
}

}  // namespace
}  // namespace vp
