// GELU and SiLU, both x g(x) with g(x) + g(−x) = 1, and what serves any f with f(x) = x + f(−x).
#pragma once

#include "gaussian.h"

namespace vp {
namespace {

// A Gaussian expectation and its first four derivatives by the mean.
struct Smoothed {
  Real d0, d1, d2, d3, d4;
};

// Of Φ((x − centre) / √width), given z = k (m − centre) and k = 1 / √(width + v).
VP_INLINE Smoothed smoothed_step(Real z, Real k) {
  const Tail tail = normal_tail(magnitude(z), splat(1.f));
  const Real d1 = k * tail.density, zk = z * k, kk = k * k;
  return {z > 0.f ? 1.f - tail.mass : tail.mass, d1, -zk * d1, (zk * zk - kk) * d1, zk * (3.f * kk - zk * zk) * d1};
}

VP_INLINE void add_scaled(Smoothed& to, float w, Smoothed x) {
  to.d0 += w * x.d0, to.d1 += w * x.d1, to.d2 += w * x.d2, to.d3 += w * x.d3, to.d4 += w * x.d4;
}

// By Stein's lemma, from g and g² smoothed at `left` = −|m|, where nothing cancels against m².
VP_INLINE Response gated(Real left, Real v, Smoothed g, Smoothed p) {
  const Real mean = left * g.d0 + v * g.d1, mean_m = g.d0 + left * g.d1 + v * g.d2;
  const Real mean_v = g.d1 + 0.5f * (left * g.d2 + v * g.d3);
  const Real second = left * (left * p.d0 + 2.f * v * p.d1) + v * (p.d0 + v * p.d2);
  const Real second_m = left * (2.f * p.d0 + left * p.d1 + 2.f * v * p.d2) + v * (3.f * p.d1 + v * p.d3);
  const Real second_v = p.d0 + left * (2.f * p.d1 + 0.5f * left * p.d2 + v * p.d3) + v * (2.5f * p.d2 + 0.5f * v * p.d4);
  return {mean, second - mean * mean, mean_m, mean_v, second_m - 2.f * mean * mean_m, second_v - 2.f * mean * mean_v};
}

// The derivative of its mean slope by v.
VP_INLINE Real gated_slope_v(Real left, Real v, Smoothed g) { return 0.5f * (3.f * g.d2 + left * g.d3 + v * g.d4); }

// From the response at −|m|, since f(x) = x + f(−x).
VP_INLINE Response unmirrored(Real m, Real v, Real slope_v, Response r) {
  const Response right = {m + r.mean, r.var + v * (1.f - 2.f * r.mean_m), 1.f - r.mean_m, r.mean_v,
                          4.f * (v * r.mean_v) - r.var_m, 1.f + r.var_v - 2.f * (r.mean_m + v * slope_v)};
  r = choose(m > 0.f, right, r);
  r.var = at_least_zero(r.var);
  return r;
}

struct Node {
  float at, weight;
};

// Four Gauss–Legendre points on [0, 1].
VP_INLINE Node legendre_node(int i) {
  const Node nodes[4] = {
      {0.0694318442f, 0.173927423f}, {0.330009478f, 0.326072577f}, {0.669990522f, 0.326072577f}, {0.930568156f, 0.173927423f}};
  return nodes[i];
}

VP_INLINE Response gelu(Real m, Real var) {
  const Real v = capped(var, kLargest), k = inverse_root(1.f + v), a = inverse_root(1.f + 2.f * v);
  const Real width = (1.f + v) * k, wider = (1.f + 2.f * v) * a;
  const Real h = -capped(magnitude(m) * k, kTailCap), left = h * width;
  const Smoothed g = smoothed_step(h, k), inner = smoothed_step(a * h, a);
  // Var Φ(x) = (1/π) ∫ exp(−h² (1 + t²) / (1 + t)²) / (1 + t²) dt, by four Gauss–Legendre points.
  const Real end = v * reciprocal(1.f + v + wider);
  Real gate_var = splat(0.f);
  VP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Real t = legendre_node(i).at * end, square = 1.f + t * t, sum = (1.f + t) * (1.f + t), both = reciprocal(square * sum);
    gate_var += 0.318309886f * legendre_node(i).weight * end * sum * both * exponential(-h * h * square * square * both);
  }
  const Real i = inner.d0, q = inner.d1, aa = a * a, hh = h * h, twice = 2.f * g.d1;
  const Smoothed p = {g.d0 * g.d0 + gate_var, twice * i, twice * k * (q - h * i),
                      twice * k * k * ((hh - 1.f) * i - (2.f + aa) * h * q),
                      twice * k * k * k * (h * (3.f - hh) * i + q * (hh * (3.f + aa * (3.f + aa)) - 3.f - aa))};
  Response r = gated(left, v, g, p);
  const Real shift = v * g.d1;  // the variance again, as a sum of terms that each vanish with v
  r.var = v * p.d0 + left * (left * gate_var) + shift * (2.f * left * (2.f * i - g.d0) + 2.f * v * k * (q - h * i) - shift);
  return unmirrored(m, v, gated_slope_v(left, v, g), r);
}

// A function's value and slope.
struct Point {
  Real value, slope;
};

// Six-point Gauss–Hermite around −|m|. `around(step)` gives f there less and plus the step, and `base`
// is f there. Below a floor differences drown in rounding, and all is linear in v.
template <class Around>
VP_INLINE Response mirrored_hermite(Real m, Real v, Real base, Around around) {
  const float nodes[3] = {0.616706590f, 1.88917588f, 3.32425743f};
  const float weights[3] = {0.40882847f, 0.088615746f, 0.0025557844f};
  const Real probed = v < 1e-4f ? splat(1e-4f) : v, s = root(probed), zero = splat(0.f), own = m > 0.f ? s : zero;
  Real first = zero, second = zero, slope = zero, tilt = zero, cross = zero, cross_tilt = zero;
  VP_UNROLL
  for (int i = 0; i < 3; ++i) {
    Point points[2];
    around(nodes[i] * s, points[0], points[1]);
    VP_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float z = side ? nodes[i] : -nodes[i];
      // For m > 0 the node is −x, and f(−x) = f(x) − x.
      const Real gap = points[side].value - base - z * own, f_x = points[side].slope - (m > 0.f ? splat(1.f) : zero);
      first += weights[i] * gap, second += weights[i] * gap * gap, slope += weights[i] * f_x;
      tilt += weights[i] * z * f_x, cross += weights[i] * gap * f_x, cross_tilt += weights[i] * z * gap * f_x;
    }
  }
  const Real share = v / probed, sign = m > 0.f ? splat(-1.f) : splat(1.f);
  return {at_least_zero(m) + base + share * first, share * at_least_zero(second - first * first), sign * slope,
          0.5f * tilt / s, 2.f * sign * share * (cross - first * slope), (cross_tilt - first * tilt) / s};
}

VP_INLINE Response silu_narrow(Real m, Real v) {
  const Real left = -capped(magnitude(m), 60.f), e = exponential(left);
  const auto point = [](Real x, Real gate) { return Point{x * gate, gate * (1.f + x * (1.f - gate))}; };
  return mirrored_hermite(m, v, left * e * reciprocal(1.f + e), [&](Real step, Point& less, Point& more) VP_INLINED {
    const Real down = exponential(-step), below = e * down, both = 1.f / ((1.f + below) * (down + e));
    less = point(left - step, below * (down + e) * both), more = point(left + step, e * (1.f + below) * both);
  });
}

VP_INLINE Response silu(Real m, Real var) {
  const Real v = capped(var, kLargest);
  const auto wide = v >= 1.f;
  if (!any(wide)) return silu_narrow(m, v);
  const Real left = -capped(magnitude(m), 4e19f);  // twelve times the largest std
  Smoothed g = {}, p = {};
  VP_UNROLL
  for (int i = 0; i < 5; ++i) {
    const MixtureTerm term = mixture_term(i);
    const Real k = inverse_root(term.width + v);
    const Smoothed step = smoothed_step(-capped((term.centre - left) * k, kTailCap), k);
    add_scaled(g, term.first, step), add_scaled(p, term.second, step);
  }
  const Response r = unmirrored(m, v, gated_slope_v(left, v, g), gated(left, v, g, p));
  return any(!wide) ? choose(wide, r, silu_narrow(m, capped(v, 1.f))) : r;
}

}  // namespace
}  // namespace vp
