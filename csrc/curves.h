// The activations that have a shape of their own: leaky ReLU, the clamps, hardswish, ELU and softplus.
// docs/method.md derives them. In the names of slopes, `_m` and `_v` mean by the input's mean and variance.
#pragma once

#include "moments.h"

namespace vp {
namespace {

// slope · x below 0 and x above: a line through the mean, plus `jump` times the tail beyond the kink.
VP_INLINE Response leaky_relu(Real m, Real v, Real slope) {
  const Real s = root(v);
  const auto [a, density, mass, excess] = normal_tail(magnitude(m), s);
  const Real own = m > 0.f ? splat(1.f) : slope, jump = 1.f - slope, turn = m > 0.f ? -jump : jump;
  const Real tail_var = mass - excess * (a + excess), at_kink = s == 0.f ? splat(0.f) : density / s;
  return {own * m + jump * (s * excess),
          v * at_least_zero(own * own + jump * jump * tail_var + 2.f * own * turn * mass),
          own + turn * mass,
          0.5f * jump * at_kink,
          2.f * jump * s * (turn * excess * (1.f - mass) + own * density),
          own * own + jump * jump * (mass - excess * density) + own * turn * (2.f * mass + a * density)};
}

// The derivatives of its two moments by the slope.
VP_INLINE Gaussian leaky_relu_by_slope(Real m, Real v, Real slope) {
  const Real s = root(v);
  const auto [a, density, mass, excess] = normal_tail(magnitude(m), s);
  const Real jump = 1.f - slope, tail_var = mass - excess * (a + excess);
  const Real from_line = m > 0.f ? mass : slope + (jump - slope) * mass;
  return {(m > 0.f ? splat(0.f) : m) - s * excess, 2.f * v * (from_line - jump * tail_var)};
}

// y = clamp(x) − centre, where the centre is the clamped mean. y lies in [low, high].
struct Clamped {
  Real centre, low, high;
  Real inside[5];                  // E[yᵏ; x between the knots]
  Real powers[5];                  // E[yᵏ]
  Real low_density, high_density;  // of x at the knots
};

// The variance beyond which a std dwarfs the interval between two knots.
VP_INLINE float wide_variance(float width) { return 2.f * width * width; }

template <int order, bool may_be_wide>
VP_INLINE Clamped clamped(Real m, Real v, float low_knot, float high_knot) {
  const Real s = root(v), zero = splat(0.f);
  const auto is_below = m <= low_knot;
  const auto is_above = m > high_knot;
  const Real centre = is_below ? splat(low_knot) : is_above ? splat(high_knot) : m;
  const Tail first = normal_tail(magnitude(m - low_knot), s), last = normal_tail(magnitude(m - high_knot), s);
  Clamped y = {centre, low_knot - centre, high_knot - centre};
  y.low_density = s == 0.f ? zero : first.density / s, y.high_density = s == 0.f ? zero : last.density / s;
  y.inside[0] = is_below ? first.mass - last.mass : is_above ? last.mass - first.mass : 1.f - first.mass - last.mass;
  // Integration by parts gives each power from the two before it.
  const Real offset = m - centre;
  Real at_low = s * first.density, at_high = s * last.density;
  VP_UNROLL
  for (int k = 0; k < order; ++k, at_low *= y.low, at_high *= y.high)
    y.inside[k + 1] = offset * y.inside[k] + (at_low - at_high) + (k ? float(k) * (v * y.inside[k ? k - 1 : 0]) : zero);
  // That cancels where the std dwarfs the interval. There four Gauss–Legendre points are exact enough.
  const float width = high_knot - low_knot;
  if (const auto is_wide = v > wide_variance(width); may_be_wide && any(is_wide)) {
    Real sums[5] = {};
    VP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Node node = legendre_node(i);
      const Real point = y.low + node.at * width, z = (point - offset) / s;
      Real term = node.weight * width / s * exponential(-0.5f * z * z - 0.918938533f);
      VP_UNROLL
      for (int k = 0; k <= order; ++k, term *= point) sums[k] += term;
    }
    VP_UNROLL
    for (int k = 0; k <= order; ++k) y.inside[k] = is_wide ? sums[k] : y.inside[k];
  }
  Real below = is_below ? 1.f - first.mass : first.mass, above = is_above ? 1.f - last.mass : last.mass;
  VP_UNROLL
  for (int k = 0; k <= order; ++k, below *= y.low, above *= y.high) y.powers[k] = y.inside[k] + below + above;
  return y;
}

template <bool may_be_wide>
VP_INLINE Response clamp(Real m, Real v, float low, float high) {
  const Clamped y = clamped<2, may_be_wide>(m, v, low, high);
  const Real shift = y.powers[1], mean = y.centre + shift;
  return {mean < low ? splat(low) : capped(mean, high),
          at_least_zero(y.powers[2] - shift * shift),
          y.inside[0],
          0.5f * (y.low_density - y.high_density),
          2.f * (y.inside[1] - shift * y.inside[0]),
          y.inside[0] + (y.low - shift) * y.low_density - (y.high - shift) * y.high_density};
}

template <bool may_be_wide>
VP_INLINE Response hardsigmoid(Real m, Real v) {
  const Response r = clamp<may_be_wide>(m + 3.f, v, 0.f, 6.f);
  const float k = 1.f / 6.f, kk = k * k;
  return {k * r.mean, kk * r.var, k * r.mean_m, k * r.mean_v, kk * r.var_m, kk * r.var_v};
}

// c (c + 3) / 6 of the clamped c, which is a parabola P(y) = d y + q y², plus r = relu(x − 3).
template <bool may_be_wide>
VP_INLINE Response hardswish(Real m, Real v) {
  const Clamped y = clamped<4, may_be_wide>(m, v, -3.f, 3.f);
  const Response r = relu_exact(m - 3.f, v);
  const float q = 1.f / 6.f;
  const Real d = 0.5f + 2.f * q * y.centre, shift = d * y.powers[1] + q * y.powers[2];
  const Real square = d * (d * y.powers[2] + 2.f * q * y.powers[3]) + q * q * y.powers[4];
  // f − E f at the two knots, where its slope jumps by −½.
  const Real at_low = y.low * (d + q * y.low) - shift - r.mean, rise = y.high * (d + q * y.high) - shift;
  const Real slope = d * y.inside[0] + 2.f * q * y.inside[1];  // E[P′; between the knots]
  const Real tilt = d * (d * y.inside[1] + 3.f * q * y.inside[2]) + 2.f * q * q * y.inside[3];  // of P P′
  const Real steepness = d * d * y.inside[0] + 6.f * q * (d * y.inside[1] + q * y.inside[2]);   // of P′² + P P″
  const Real total = shift + r.mean;
  return {q * y.centre * (y.centre + 3.f) + total,
          at_least_zero(square - shift * shift + r.var + 2.f * (r.mean * rise)),
          slope + r.mean_m,
          q * y.inside[0] - 0.25f * (y.low_density + y.high_density),
          2.f * (tilt - total * slope + rise * r.mean_m) + r.var_m,
          steepness - 2.f * q * y.inside[0] * total + r.mean_m -
              0.5f * (at_low * y.low_density + (rise - r.mean) * y.high_density)};
}

// Of n = exp(min(x, 0)) − 1: its two moments, and its mean slope E[eˣ; x < 0].
struct Decay {
  Real mean, var, slope;
};

// E[exp(k x); x < 0]
VP_INLINE Real left_exponential(float k, Real m, Real v, Real s, Tail tail) {
  const Real b = m / s + k * s, near = tail.density * mills_ratio(magnitude(b));
  return b < 0.f ? exponential(k * (m + 0.5f * k * v)) - near : near;
}

VP_INLINE Decay decay_wide(Real m, Real v, Real s, Tail tail) {
  const Real first = left_exponential(1.f, m, v, s, tail), second = left_exponential(2.f, m, v, s, tail);
  const Real left = m > 0.f ? tail.mass : 1.f - tail.mass, right = m > 0.f ? 1.f - tail.mass : tail.mass;
  return {first - left, second + right * left - first * (first + 2.f * right), first};
}

// The differences above cancel for a small std. So take t, which is eˣ − 1 beyond the kink and 0 on
// the mean's side, as a series in the tail's moments. n is t itself, or a log-normal less t.
VP_INLINE Decay decay_narrow(Real m, Real v, Real s, Tail tail) {
  const Real h = m > 0.f ? -s : s, g1 = tail.excess, g2 = tail.mass - tail.a * g1;
  const Real g3 = 2.f * g1 - tail.a * g2, g4 = 3.f * g2 - tail.a * g3;
  const Real t = h * (g1 + h * (0.5f * g2 + h * (g3 * (1.f / 6.f) + h * g4 * (1.f / 24.f))));
  const Real square = v * (g2 + h * (g3 + h * g4 * (7.f / 12.f)));
  const Real power = m + 0.5f * v, whole = exponential(power), less_one = exponential_less_one(power);
  const Real whole_var = whole * whole * v * (1.f + 0.5f * v);
  return {m > 0.f ? t : less_one - t, m > 0.f ? square - t * t : whole_var - square + t * (2.f * less_one - t),
          m > 0.f ? tail.mass + t : whole - tail.mass - t};
}

// left · n + right · relu(x). One of the two is always 0, which gives their covariance.
VP_INLINE Response elu(Real m, Real v, float left, float right) {
  const Real s = root(v);
  const Tail tail = normal_tail(magnitude(m), s);
  const Response r = relu_exact(m, v);
  Decay n = decay_wide(m, v, s, tail);
  if (const auto is_narrow = s < 0.06f; any(is_narrow)) {
    const Decay small = decay_narrow(m, v, s, tail);
    n = {is_narrow ? small.mean : n.mean, is_narrow ? small.var : n.var, is_narrow ? small.slope : n.slope};
  }
  const Real n_mean_v = 0.5f * n.slope - r.mean_v, n_var_m = 2.f * (n.var + n.mean * r.mean_m);
  const Real n_var_v = n_var_m + n.slope * (n.slope + r.mean_m) + 2.f * n.mean * r.mean_v;
  const float ll = left * left, rr = right * right, both = 2.f * left * right;
  return {left * n.mean + right * r.mean,
          at_least_zero(ll * n.var + rr * r.var - both * (n.mean * r.mean)),
          left * n.slope + right * r.mean_m,
          left * n_mean_v + right * r.mean_v,
          ll * n_var_m + rr * r.var_m - both * (n.slope * r.mean + n.mean * r.mean_m),
          ll * n_var_v + rr * r.var_v - both * (n_mean_v * r.mean + n.mean * r.mean_v)};
}

// log(1 + eˣ)
VP_INLINE Point ramp(Real x) {
  const Real e = exponential(-magnitude(x)), large = reciprocal(1.f + e);
  return {at_least_zero(x) + logarithm_of_one_plus(e), x > 0.f ? large : e * large};
}

VP_INLINE Response softplus_narrow(Real m, Real v) {
  const Real left = -capped(magnitude(m), 60.f);
  return mirrored_hermite(m, v, ramp(left).value, [&](Real step, Point& less, Point& more) VP_INLINED {
    less = ramp(left - step), more = ramp(left + step);
  });
}

// The sigmoid's mixture of Φ, integrated once for the softplus and twice for its square.
// bench/studies/fit_sigmoid_mixture.py fits the weights of the square.
VP_INLINE Response softplus_wide(Real m, Real v) {
  const float of_parabolas[5] = {2.0056718e-06f, 2.45974726f, -0.335756024f, -1.11795365f, -0.00603958948f};
  const float of_steps[5] = {1.12874638e-07f, 1.17204372f, 0.105780627f, 1.06045654f, 0.00466842973f};
  const Real left = -capped(magnitude(m), 4e19f), zero = splat(0.f);
  Response r = {};  // holds E[f²] in place of the variance until the end
  Smoothed g = {};
  VP_UNROLL
  for (int i = 0; i < 5; ++i) {
    const MixtureTerm term = mixture_term(i);
    const Real k = inverse_root(term.width + v), z = -capped((term.centre - left) * k, kTailCap);
    const Real std = (term.width + v) * k;
    const Smoothed step = smoothed_step(z, k);
    const Real line = std * (z * step.d0 + std * step.d1), parabola = std * (z * line + std * step.d0);
    add_scaled(g, term.first, step);
    r.mean += term.first * line;
    r.var += of_parabolas[i] * parabola + of_steps[i] * step.d0;
    r.var_m += 2.f * of_parabolas[i] * line + of_steps[i] * step.d1;
    r.var_v += of_parabolas[i] * step.d0 + 0.5f * of_steps[i] * step.d2;
  }
  r = {r.mean, r.var - r.mean * r.mean, g.d0, 0.5f * g.d1, r.var_m - 2.f * r.mean * g.d0, r.var_v - r.mean * g.d1};
  Real slope_v = 0.5f * g.d2;
  if (const auto is_far = left + 2.5f * v < -5.f; any(is_far)) {
    r = choose(is_far, sigmoid_log_normal(left, is_far ? v : zero), r);
    slope_v = is_far ? r.mean_v : slope_v;
  }
  return unmirrored(m, v, slope_v, r);
}

VP_INLINE Response softplus(Real m, Real var) {
  const Real v = capped(var, 1e36f);
  const auto is_wide = v >= 1.f;
  if (!any(is_wide)) return softplus_narrow(m, v);
  const Response wide = softplus_wide(m, v);
  return any(!is_wide) ? choose(is_wide, wide, softplus_narrow(m, capped(v, 1.f))) : wide;
}

// softplus(β x) / β
VP_INLINE Response softplus(Real m, Real v, float beta) {
  const Response r = softplus(beta * m, beta * beta * v);
  const float k = 1.f / beta;
  return {k * r.mean, k * k * r.var, r.mean_m, beta * r.mean_v, k * r.var_m, r.var_v};
}

// `slope` is the leaky ReLU's, which may differ between channels.
template <bool may_be_wide = true>
VP_INLINE Response respond(Curve curve, Gaussian x, Real slope) {
  const Real m = x.var >= 0.f ? x.mean : splat(__builtin_nanf(""));
  switch (curve.shape) {
    case Shape::leaky_relu: return leaky_relu(m, x.var, slope);
    case Shape::clamp: return clamp<may_be_wide>(m, x.var, curve.first, curve.second);
    case Shape::hardsigmoid: return hardsigmoid<may_be_wide>(m, x.var);
    case Shape::hardswish: return hardswish<may_be_wide>(m, x.var);
    case Shape::elu: return elu(m, x.var, curve.first, curve.second);
    default: return softplus(m, x.var, curve.first);
  }
}

}  // namespace
}  // namespace vp
