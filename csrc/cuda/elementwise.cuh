// Activations, max pooling, a calibration's terms and dropout.
#pragma once

#include "device.cuh"
// After device.cuh, which defines VP_INLINE.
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

template <class T>
__global__ void __launch_bounds__(kThreads) max_pool_kernel(MaxPoolProblem p) {
  for (Index i = thread_index(); i < p.maps * p.outputs * p.channels; i += thread_count()) {
    const Index window = i / p.channels, map = window / p.outputs * p.inputs;
    Gaussian best = {};
    for (Index tap = 0; tap < p.taps; ++tap) {
      const Index position = p.windows[tap * p.outputs + window % p.outputs];
      const Index at = (map + position) * p.channels + i % p.channels;
      const Gaussian x = position < 0 ? Gaussian{-1e38f, 0.f} : Gaussian{load<T>(p.mean, at), checked_variance(p.var[at])};
      best = tap ? larger(best, x) : x;
    }
    store<T>(p.out_mean, i, best.mean), p.out_var[i] = best.var;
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
