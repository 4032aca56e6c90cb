// The moment formulas that kernels call, for host and device. gaussian.h says what the includer defines.
#pragma once

#include "gated.h"

namespace vp {
namespace {

// The sigmoid, or tanh(x) = 2 σ(2x) − 1.
VP_INLINE Response scaled_sigmoid(Activation activation, Gaussian x) {
  const Real m = x.var >= 0.f ? x.mean : splat(__builtin_nanf(""));
  const float k = activation.function == Function::tanh      ? 2.f
                  : activation.function == Function::sigmoid ? 1.f
                                                             : __builtin_nanf(""),
              kk = k * k;
  const Real km = -k * capped(-capped(m, kLargest), kLargest), kv = kk * capped(x.var, kLargest);
  const Response r = activation.approx == Approx::exact    ? sigmoid_exact(km, kv)
                     : activation.approx == Approx::probit ? sigmoid_probit(km, kv, activation.probit_scale)
                                                           : sigmoid_taylor(km, kv);
  return {k * r.mean + (1.f - k), kk * r.var,       kk * r.mean_m,
          kk * k * r.mean_v,      kk * k * r.var_m, kk * kk * r.var_v};
}

// Only the activation kernel takes GELU and SiLU, which would cost every other one registers.
template <bool takes_gated = false>
VP_INLINE Response respond(Activation activation, Gaussian x) {
  const Real zero = splat(0.f), one = splat(1.f);
  if (activation.function == Function::identity) return {x.mean, x.var, one, zero, zero, one};
  if (activation.function == Function::relu && activation.approx != Approx::taylor)
    return relu_exact(x.mean, x.var);  // its √v makes the NaN for a negative variance
  const Real m = x.var >= 0.f ? x.mean : splat(__builtin_nanf(""));
  if (activation.function == Function::relu) return relu_taylor(m, x.var);
  if (takes_gated && activation.function == Function::gelu) return gelu(m, x.var);
  if (takes_gated && activation.function == Function::silu) return silu(m, x.var);
  return scaled_sigmoid(activation, x);
}

template <bool takes_gated = false>
VP_INLINE Gaussian activate(Activation activation, Gaussian x) {
  if (activation.function == Function::relu && activation.approx != Approx::taylor) return relu_forward(x);
  const Response r = respond<takes_gated>(activation, x);
  return {r.mean, r.var};
}

VP_INLINE Gaussian activate(Function function, Activation like, Gaussian x) {
  return activate({function, like.approx, like.probit_scale}, x);
}

// The gradients by (m, v), given those by the output's moments.
VP_INLINE Gaussian pull_back(Response r, Gaussian grad) {
  return {grad.mean * r.mean_m + grad.var * r.var_m, grad.mean * r.mean_v + grad.var * r.var_v};
}

VP_INLINE Gaussian activate_backward(Activation activation, Gaussian x, Gaussian grad) {
  return pull_back(respond<true>(activation, x), grad);
}

// The gradients by a's moments, given those by a b's.
VP_INLINE Gaussian product_backward(Gaussian a, Gaussian b, Gaussian grad) {
  return {grad.mean * b.mean + 2.f * grad.var * b.var * a.mean, grad.var * (b.var + b.mean * b.mean)};
}

constexpr float kPadding = -1e38f;  // of a max pool: finite, so that two such taps have a difference

// The larger of two independent Gaussians (Clark 1961), arranged like the ReLU so as not to cancel.
VP_INLINE Gaussian larger(Gaussian a, Gaussian b) {
  const Real total = a.var + b.var, s = root(total);
  const Tail tail = normal_tail(magnitude(a.mean - b.mean), s);
  const auto first = a.mean > b.mean;
  const Real blend = (first ? a.var : b.var) * (1.f - tail.mass) + (first ? b.var : a.var) * tail.mass;
  return {(first ? a.mean : b.mean) + s * tail.excess,
          at_least_zero(blend - total * tail.excess * (tail.a + tail.excess))};
}

// Replaces `grad`, that of larger(a, b), by that of a. Returns that of b.
VP_INLINE Gaussian larger_backward(Gaussian a, Gaussian b, Gaussian& grad) {
  const Real total = a.var + b.var, s = root(total), zero = splat(0.f);
  const auto [distance, density, mass, excess] = normal_tail(magnitude(a.mean - b.mean), s);
  const auto first = a.mean > b.mean;
  const Real inverse = s == 0.f ? zero : 1.f / s, share = (first ? a.var : b.var) * inverse * inverse;  // the leader's
  const Real var_m = 2.f * s * (share * density - excess * (1.f - mass));
  const Real by_either_var = 0.5f * grad.mean * density * inverse - grad.var * density * (distance * share + excess);
  const Gaussian leader = {grad.mean * (1.f - mass) + grad.var * var_m, by_either_var + grad.var * (1.f - mass)};
  const Gaussian other = {grad.mean * mass - grad.var * var_m, by_either_var + grad.var * mass};
  grad = {first ? leader.mean : other.mean, first ? leader.var : other.var};
  return {first ? other.mean : leader.mean, first ? other.var : leader.var};
}

}  // namespace
}  // namespace vp
