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

// The larger of two independent Gaussians (Clark 1961), arranged like the ReLU so as not to cancel.
VP_INLINE Gaussian larger(Gaussian a, Gaussian b) {
  const Real total = a.var + b.var, s = root(total);
  const Tail tail = normal_tail(magnitude(a.mean - b.mean), s);
  const auto first = a.mean > b.mean;
  const Real blend = (first ? a.var : b.var) * (1.f - tail.mass) + (first ? b.var : a.var) * tail.mass;
  return {(first ? a.mean : b.mean) + s * tail.excess,
          at_least_zero(blend - total * tail.excess * (tail.a + tail.excess))};
}

// `gates` are the pre-activations i, f, g, o. Updates c and returns h.
VP_INLINE Gaussian lstm_update(Activation like, const Gaussian (&gates)[4], Gaussian& c) {
  const Gaussian input = activate(Function::sigmoid, like, gates[0]);
  const Gaussian forget = activate(Function::sigmoid, like, gates[1]);
  c = forget * c + input * activate(Function::tanh, like, gates[2]);
  return activate(Function::sigmoid, like, gates[3]) * activate(Function::tanh, like, c);
}

// Replaces `gates` by their gradients, and returns those of the old c.
VP_INLINE Gaussian lstm_update_backward(Activation like, Gaussian (&gates)[4], Gaussian c, Gaussian by_h, Gaussian by_c) {
  const Activation sigmoid = {Function::sigmoid, like.approx, like.probit_scale};
  const Activation tanh = {Function::tanh, like.approx, like.probit_scale};
  const Response i = respond(sigmoid, gates[0]), f = respond(sigmoid, gates[1]);
  const Response g = respond(tanh, gates[2]), o = respond(sigmoid, gates[3]);
  const auto of = [](Response r) { return Gaussian{r.mean, r.var}; };
  const Response squashed = respond(tanh, of(f) * c + of(i) * of(g));
  by_c = by_c + pull_back(squashed, product_backward(of(squashed), of(o), by_h));
  gates[0] = pull_back(i, product_backward(of(i), of(g), by_c));
  gates[1] = pull_back(f, product_backward(of(f), c, by_c));
  gates[2] = pull_back(g, product_backward(of(g), of(i), by_c));
  gates[3] = pull_back(o, product_backward(of(o), of(squashed), by_h));
  return product_backward(c, of(f), by_c);
}

// h′ = n + z (h − n), in which n and z each appear twice and are the same value.
VP_INLINE Gaussian gru_update(Activation like, Gaussian reset, Gaussian update, Gaussian from_x,
                              Gaussian from_h, Gaussian h) {
  const Gaussian z = activate(Function::sigmoid, like, update);
  const Gaussian n = activate(Function::tanh, like, from_x + activate(Function::sigmoid, like, reset) * from_h);
  const Real gap = h.mean - n.mean, rest = 1.f - z.mean;
  return {n.mean + z.mean * gap,
          rest * rest * n.var + z.mean * z.mean * h.var + z.var * (gap * gap + n.var + h.var)};
}

}  // namespace
}  // namespace vp
