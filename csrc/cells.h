// One step of the recurrent cells and its gradients, for host and device.
#pragma once

#include "moments.h"

namespace vp {
namespace {

VP_INLINE Gaussian moments_of(Response r) { return {r.mean, r.var}; }

VP_INLINE Response respond(Function function, Activation like, Gaussian x) {
  return respond({function, like.approx, like.probit_scale}, x);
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
  const Response i = respond(Function::sigmoid, like, gates[0]), f = respond(Function::sigmoid, like, gates[1]);
  const Response g = respond(Function::tanh, like, gates[2]), o = respond(Function::sigmoid, like, gates[3]);
  const Response squashed = respond(Function::tanh, like, moments_of(f) * c + moments_of(i) * moments_of(g));
  by_c = by_c + pull_back(squashed, product_backward(moments_of(squashed), moments_of(o), by_h));
  gates[0] = pull_back(i, product_backward(moments_of(i), moments_of(g), by_c));
  gates[1] = pull_back(f, product_backward(moments_of(f), c, by_c));
  gates[2] = pull_back(g, product_backward(moments_of(g), moments_of(i), by_c));
  gates[3] = pull_back(o, product_backward(moments_of(o), moments_of(squashed), by_h));
  return product_backward(c, moments_of(f), by_c);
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

// `gates` are gru_update's first four. Replaces them by their gradients, and returns those of the old h.
VP_INLINE Gaussian gru_update_backward(Activation like, Gaussian (&gates)[4], Gaussian h, Gaussian by) {
  const Response r = respond(Function::sigmoid, like, gates[0]), z = respond(Function::sigmoid, like, gates[1]);
  const Response n = respond(Function::tanh, like, gates[2] + moments_of(r) * gates[3]);
  const Real gap = h.mean - n.mean, rest = 1.f - z.mean, by_gap = 2.f * by.var * z.var * gap;
  gates[1] = pull_back(z, {by.mean * gap + 2.f * by.var * (z.mean * h.var - rest * n.var), by.var * (gap * gap + n.var + h.var)});
  gates[2] = pull_back(n, {by.mean * rest - by_gap, by.var * (rest * rest + z.var)});
  gates[0] = pull_back(r, product_backward(moments_of(r), gates[3], gates[2]));
  gates[3] = product_backward(gates[3], moments_of(r), gates[2]);
  return {by.mean * z.mean + by_gap, by.var * (z.mean * z.mean + z.var)};
}

// The gradients of one unit of one row. `io` has read(array, index) and write(array, index, x).
template <class Io>
VP_INLINE void step_backward(const CellBackwardProblem& p, float rho, Index row, Index unit, Io io) {
  const Index at = row * p.hidden + unit, first = (p.offset + row) * p.gates + unit, plane = p.total * p.gates;
  const auto read = [&](Array mean, const float* var, Index i) VP_INLINED {
    return Gaussian{mean.data ? io.read(mean, i) : splat(0.f), var ? io.read(var, i) : splat(0.f)};
  };
  const auto planes = [&](const float* from, int gate) VP_INLINED {
    const Index i = first + gate * p.hidden;
    return Planes{io.read(from, i), io.read(from, plane + i), io.read(from, 2 * plane + i)};
  };
  const auto joint = [&](int gate) VP_INLINED { return planes(p.from_x, gate) + planes(p.from_h, gate); };
  const auto write = [&](float* to, int gate, Gaussian grad, Planes of) VP_INLINED {
    const Index i = first + gate * p.hidden;
    io.write(to, i, grad.mean), io.write(to, plane + i, grad.var), io.write(to, 2 * plane + i, of.spread);
  };
  const Gaussian by_h = read(p.grad_out_mean, p.grad_out_var, p.offset * p.hidden + at) + read(p.grad_h_mean, p.grad_h_var, at);
  if (p.cell == Cell::rnn_tanh || p.cell == Cell::rnn_relu) {
    const Response r = respond(p.cell == Cell::rnn_tanh ? Function::tanh : Function::relu, p.gate, joint(0).moments(rho));
    return write(p.to_gates, 0, pull_back(r, by_h), joint(0));
  }
  const Gaussian c = read(p.c_mean, p.c_var, p.offset * p.hidden + at), by_c = read(p.grad_c_mean, p.grad_c_var, at);
  const bool is_gru = p.cell == Cell::gru;
  const Planes given[4] = {joint(0), joint(1), is_gru ? planes(p.from_x, 2) : joint(2), is_gru ? planes(p.from_h, 2) : joint(3)};
  Gaussian gates[4] = {given[0].moments(rho), given[1].moments(rho), given[2].moments(rho), given[3].moments(rho)};
  const Gaussian to_c = is_gru ? gru_update_backward(p.gate, gates, c, by_h + by_c) : lstm_update_backward(p.gate, gates, c, by_h, by_c);
  VP_UNROLL
  for (int i = 0; i < 3; ++i) {
    write(p.to_gates, i, gates[i], given[i]);
    if (is_gru) write(p.to_h_gates, i, gates[i == 2 ? 3 : i], given[i == 2 ? 3 : i]);
  }
  if (!is_gru) write(p.to_gates, 3, gates[3], given[3]);
  io.write(p.to_c_mean, at, to_c.mean), io.write(p.to_c_var, at, to_c.var);
}

}  // namespace
}  // namespace vp
