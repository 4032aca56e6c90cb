// Activations, max pooling, a calibration's terms and dropout.
#pragma once

#include "device.cuh"
// After device.cuh, which defines VP_INLINE.
#include "../curves.h"
#include "../masks.h"

namespace vp {
namespace {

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
      const Gaussian y = backward ? activate_backward(p.activation, x, grad) : activate<true>(p.activation, x);
      mean.at[j] = T(y.mean), var.at[j] = y.var;
    }
    *reinterpret_cast<Pack<T, count>*>(static_cast<T*>(p.out_mean) + i) = mean;
    *reinterpret_cast<Pack<float, count>*>(p.out_var + i) = var;
  }
}

template <class T, bool backward>
__global__ void __launch_bounds__(kThreads) curve_kernel(CurveProblem p) {
  for (Index i = thread_index(); i < p.size; i += thread_count()) {
    const float slope = p.slopes ? p.slopes[i / p.positions % p.channels] : p.curve.first;
    const Gaussian x = {load<T>(p.mean, i), p.var[i]};
    const Response r = respond(p.curve, x, slope);
    Gaussian y = {r.mean, r.var};
    if (backward) {
      const Gaussian grad = {load<T>(p.grad_mean, i), p.grad_var[i]};
      y = pull_back(r, grad);
      if (p.to_slopes) {
        const Gaussian by_slope = leaky_relu_by_slope(x.mean, x.var, slope);
        p.to_slopes[i] = grad.mean * by_slope.mean + grad.var * by_slope.var;
      }
    }
    store<T>(p.out_mean, i, y.mean), p.out_var[i] = y.var;
  }
}

// What one tap of a window holds. `i` counts the outputs of all maps and channels.
template <class T, class Problem>
VP_INLINE Gaussian tap_of(const Problem& p, Index i, Index tap) {
  const Windows w = p.windows;
  const Index window = i / w.channels, position = w.table[tap * w.outputs + window % w.outputs];
  const Index at = (window / w.outputs * w.inputs + position) * w.channels + i % w.channels;
  return position < 0 ? Gaussian{kPadding, 0.f} : Gaussian{load<T>(p.mean, at), checked_variance(p.var[at])};
}

template <class T>
__global__ void __launch_bounds__(kThreads) max_pool_kernel(MaxPoolProblem p) {
  const Windows w = p.windows;
  for (Index i = thread_index(); i < w.maps * w.outputs * w.channels; i += thread_count()) {
    Gaussian best = tap_of<T>(p, i, 0);
    for (Index tap = 1; tap < w.taps; ++tap) best = larger(best, tap_of<T>(p, i, tap));
    store<T>(p.out_mean, i, best.mean), p.out_var[i] = best.var;
  }
}

// A tap's slot holds the largest before it, and then its gradient.
template <class T>
__global__ void __launch_bounds__(kThreads) max_pool_backward_kernel(MaxPoolBackwardProblem p) {
  const Windows w = p.windows;
  const Index per_map = w.outputs * w.channels;
  float* const to_mean = static_cast<float*>(p.to_mean);
  for (Index i = thread_index(); i < w.maps * per_map; i += thread_count()) {
    Index slot = i / per_map * w.taps * per_map + i % per_map;
    Gaussian best = tap_of<T>(p, i, 0), grad = {load<T>(p.grad_mean, i), p.grad_var[i]};
    for (Index tap = 1; tap < w.taps; ++tap) {
      slot += per_map;
      to_mean[slot] = best.mean, p.to_var[slot] = best.var;
      best = larger(best, tap_of<T>(p, i, tap));
    }
    for (Index tap = w.taps - 1; tap > 0; --tap, slot -= per_map) {
      const Gaussian to_tap = larger_backward({to_mean[slot], p.to_var[slot]}, tap_of<T>(p, i, tap), grad);
      to_mean[slot] = to_tap.mean, p.to_var[slot] = to_tap.var;
    }
    to_mean[slot] = grad.mean, p.to_var[slot] = grad.var;
  }
}

__global__ void __launch_bounds__(kThreads) channels_kernel(ChannelsProblem p) {
  for (Index i = thread_index(); i < p.rows * p.positions; i += thread_count()) {
    const Index row = i / p.positions, position = i % p.positions;
    float sums[kDirections] = {};
    for (Index k = 0; k < p.inputs; ++k) {
      const float s = root(p.in_var[(row * p.inputs + k) * p.positions + position]);
      VP_UNROLL
      for (int r = 0; r < kDirections; ++r) sums[r] += p.directions[r * p.inputs + k] * s;
    }
    for (Index k = 0; k < p.outputs; ++k) {
      const Index at = (row * p.outputs + k) * p.positions + position;
      float var = p.gain[k] * p.var[at];
      VP_UNROLL
      for (int r = 0; r < kDirections; ++r) var += p.spread[k * kDirections + r] * sums[r] * sums[r];
      p.out_var[at] = var;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) dropout_kernel(DropoutProblem p) {
  const float scale = 1 / (1 - p.p), share = p.p * p.strata;
  for (Index i = thread_index(); i < p.size; i += thread_count()) {
    const std::uint32_t element = element_bits(i, p.key);
    float left = 0.f;
    for (Index sample = p.first - p.first % p.strata; sample < p.first + p.samples; ++sample) {
      if (sample % p.strata == 0) left = drops_in_group(element, sample_bits(2 * sample + 1, p.key), share);
      const bool dropped = is_dropped(element, sample_bits(2 * sample, p.key), p.strata - sample % p.strata, left);
      if (const Index row = sample - p.first; row >= 0)
        store<T>(p.out, row * p.size + i, load<T>(p.x, row % p.sources * p.size + i) * (dropped ? 0.f : scale));
    }
  }
}

}  // namespace
}  // namespace vp
