// Gaussians, the ReLU and the sigmoid, for host and device. docs/method.md derives them.
//
// The includer defines `Real` (a float on the device, a SIMD vector on the host), VP_INLINE, and
// splat, root, reciprocal, inverse_root, exponential, power_of_two, logarithm, magnitude, capped and any.
// A NaN always propagates.
#pragma once

#include "problems.h"

namespace vp {
namespace {

struct Gaussian {
  Real mean, var;
};

template <int count>
struct Reals {
  Real at[count];
};

// Output moments and their derivatives by the input's m and v. Unused members are optimised away.
struct Response {
  Real mean, var, mean_m, mean_v, var_m, var_v;
};

VP_INLINE Real at_least_zero(Real x) { return x < 0.f ? splat(0.f) : x; }

// eˣ − 1 for x below ¼.
VP_INLINE Real exponential_less_one(Real x) {
  const Real series = 1.f / 6.f + x * (1.f / 24.f + x * (1.f / 120.f + x * (1.f / 720.f)));
  return x > -0.25f ? x + x * x * (0.5f + x * series) : exponential(x) - 1.f;
}

// log(1 + x) for x from −0.3 to 1. It is 2 atanh z, whose series is fitted for |z| ≤ ⅓.
VP_INLINE Real logarithm_of_one_plus(Real x) {
  const Real z = x * reciprocal(2.f + x), zz = z * z;
  return z * (2.f + zz * (0.6666641f + zz * (0.40021808f + zz * (0.27997856f + 0.28029332f * zz))));
}

// A negative variance becomes NaN rather than a plausible number.
VP_INLINE Real checked_variance(Real v) { return v < 0.f ? splat(__builtin_nanf("")) : v; }

VP_INLINE Real dropout_variance(Real m, Real v, float p) {
  return (checked_variance(v) + p * m * m) * (1.f / (1.f - p));
}

VP_INLINE Gaussian operator+(Gaussian a, Gaussian b) { return {a.mean + b.mean, a.var + b.var}; }

VP_INLINE Gaussian operator*(Gaussian a, Gaussian b) {
  return {a.mean * b.mean, a.var * (b.var + b.mean * b.mean) + b.var * a.mean * a.mean};
}

struct Planes {
  Real centre, independent, spread;
  VP_INLINE Gaussian moments(float rho) const { return {centre, independent + rho * spread * spread}; }
};

VP_INLINE Planes operator+(Planes a, Planes b) {
  return {a.centre + b.centre, a.independent + b.independent, a.spread + b.spread};
}

// The standard normal beyond a ≥ 0: φ(a), Q = Φ(−a) and g = φ − a Q. All are 0 from the cap on.
struct Tail {
  Real a, density, mass, excess;
};

constexpr float kTailCap = 12.f;

// Φ(−a) / φ(a), from bench/studies/fit_normal_tail.py, in pairs to shorten the dependency chain.
VP_INLINE Real mills_ratio(Real a) {
  const Real t = reciprocal(1.f + 0.25f * a), t2 = t * t;
  const Real low = (0.249647f + 0.255323155f * t) + t2 * (0.20172369f + 0.306594105f * t);
  const Real high = (-0.0140241495f + 0.230815538f * t) + t2 * (0.0925580864f - 0.069323769f * t);
  return t * (low + t2 * t2 * high);
}

VP_INLINE Tail normal_tail(Real distance, Real scale) {
  const auto beyond = distance >= kTailCap * scale;
  const Real a = beyond ? splat(kTailCap) : distance / scale;
  const Real density = beyond ? splat(0.f) : power_of_two(-0.72134752f * a * a - 1.32574806f);
  const Real mass = density * mills_ratio(a);
  return {a, density, mass, density - a * mass};
}

VP_INLINE Response relu_exact(Real m, Real v) {
  const Real s = root(v);
  const Tail tail = normal_tail(magnitude(m), s);
  const Real active = m > 0.f ? 1.f - tail.mass : tail.mass;  // Φ(m / s)
  const Real inactive = m > 0.f ? tail.mass : 1.f - tail.mass;
  const Real mean = at_least_zero(m) + s * tail.excess;
  const Real var = v * at_least_zero(active - tail.excess * (tail.a + tail.excess));
  const Real at_kink = s == 0.f ? splat(0.f) : tail.density / s;
  return {mean, var, active, 0.5f * at_kink, 2.f * (mean * inactive), active - mean * at_kink};
}

// The same moments in two thirds of the operations, without the slopes: log₂ g and 1 / (Q/g − a)
// come straight from polynomials of bench/studies/fit_normal_tail.py. The CPU runs it by stages.
VP_INLINE Real relu_distance(Real m, Real s) { return capped(magnitude(m) / (s + 1e-30f), kTailCap); }

VP_INLINE Real relu_log_excess(Real a) {
  const Real high = 0.00403318437f + a * (-0.000163143657f + a * (-2.46101298e-06f + 2.87595224e-07f * a));
  return -1.32574479f + a * (-1.80826881f + a * (-0.411064763f + a * (-0.0440669599f + a * high)));
}

VP_INLINE Real relu_tail_ratio(Real a) {
  return reciprocal(0.797903004f + a * (0.272831933f + a * (0.038449219f + a * (-0.00340993188f + 0.000109317788f * a))));
}

VP_INLINE Gaussian relu_assemble(Gaussian x, Real s, Real a, Real excess, Real u) {
  // Tails below 1e-16 would become subnormal in the next layer, which slows a processor tenfold.
  const Real g = a >= 8.f ? splat(0.f) : excess;
  const auto positive = x.mean > 0.f;
  const Real share = positive ? 1.f - g * (u + g + (a + a)) : g * (u - g);
  return {(positive ? x.mean : splat(0.f)) + s * g, x.var * share};
}

VP_INLINE Gaussian relu_forward(Gaussian x) {
  const Real s = root(x.var), a = relu_distance(x.mean, s);
  return relu_assemble(x, s, a, power_of_two(relu_log_excess(a)), relu_tail_ratio(a));
}

VP_INLINE Response relu_taylor(Real m, Real v) {
  const Real zero = splat(0.f), slope = m > 0.f ? splat(1.f) : at_least_zero(m);
  return {at_least_zero(m), slope * v, slope, zero, zero, slope};
}

// σ, w = σ′ = σ (1 − σ) and b = 1 − 2σ, so that w′ = w b and b′ = −2w.
struct Logistic {
  Real value, w, b;
};

VP_INLINE Logistic logistic(Real x) {
  const Real e = exponential(-magnitude(x)), large = reciprocal(1.f + e), small = e * large;
  const Real value = x > 0.f ? large : small;
  return {value, small * large, 1.f - 2.f * value};
}

VP_INLINE Response sigmoid_taylor(Real m, Real v) {
  const Logistic f = logistic(m);
  const Real gain = f.w * f.w;
  return {f.value, gain * v, f.w, splat(0.f), 2.f * gain * f.b * v, gain};
}

VP_INLINE Response sigmoid_probit(Real m, Real v, float c) {
  const Real k = 1.f / root(1.f + c * v), k_v = -0.5f * c * k * k * k;
  const Real share = c * v * k * k / (1.f + k);  // 1 − k
  const Logistic f = logistic(k * m);
  const Real mean_m = f.w * k, mean_v = f.w * m * k_v;
  return {f.value, f.w * share, mean_m, mean_v, f.b * mean_m * share, f.b * mean_v * share - f.w * k_v};
}

// Six-point Gauss–Hermite. Each pair of nodes m ± x s enters through y = 2 (cosh(x s) − 1), a
// series in v, so nothing cancels however small v is.
VP_INLINE Response sigmoid_narrow(Real m, Real v) {
  const float squared_nodes[3] = {0.380327018f, 3.5689855f, 11.0506875f};
  const float weights[3] = {0.40882847f, 0.088615746f, 0.0025557844f};
  const float series[8] = {9.55895466e-14f, 2.29414912e-11f, 4.1753514e-9f,  5.51146384e-7f,
                           4.96031746e-5f,  2.77777778e-3f,  8.33333333e-2f, 1.f};  // 2 / (2n)!
  const Logistic f = logistic(m);
  const Real w = f.w, b = f.b, bb = b * b, zero = splat(0.f);
  Real n1 = zero, n2 = zero, n3 = zero, t0 = zero, t1 = zero;  // Σ nᵏ and Σ nᵏ ∂n/∂v
  VP_UNROLL
  for (int i = 0; i < 3; ++i) {
    const Real u = squared_nodes[i] * v;
    Real y = series[0] * u, y_u = splat(8 * series[0]);
    VP_UNROLL
    for (int j = 1; j < 8; ++j) {
      y = (y + series[j]) * u;
      y_u = y_u * u + (8 - j) * series[j];
    }
    const Real damping = reciprocal(1.f + w * y), n = y * damping;
    const Real n_v = weights[i] * squared_nodes[i] * y_u * damping * damping;
    n1 += weights[i] * n, n2 += weights[i] * n * n, n3 += weights[i] * n * n * n;
    t0 += n_v, t1 += n * n_v;
  }
  const Real scatter = n2 - n1 * n1, scaled_var = 2.f * n1 + bb * scatter;
  return {f.value + w * b * n1,
          w * w * scaled_var,
          w * (1.f + (bb - 2.f * w) * n1 - w * bb * n2),
          w * b * t0,
          2.f * w * w * b * (scaled_var - w * (n2 + 2.f * scatter + bb * (n3 - n1 * n2))),
          2.f * w * w * (t0 + bb * (t1 - n1 * t0))};
}

// σ and σ² as mixtures of five Φ, from bench/studies/fit_sigmoid_mixture.py.
struct MixtureTerm {
  float first, second, centre, width;
};

VP_INLINE MixtureTerm mixture_term(int i) {
  const MixtureTerm terms[5] = {{0.0825784331f, 1.17569203e-05f, 0.f, 9.30133965f},
                                {0.26998083f, 0.500206607f, 0.562985451f, 1.18132545f},
                                {0.26998083f, 2.53446974e-07f, -0.562985451f, 1.18132545f},
                                {0.188729954f, 0.497604905f, 1.39280861f, 2.59808934f},
                                {0.188729954f, 0.00217647708f, -1.39280861f, 2.59808934f}};
  return terms[i];
}

// Needs m ≤ 0.
VP_INLINE Response sigmoid_mixture(Real m, Real v) {
  Response r = {};  // holds E[σ²] in place of the variance until the end
  VP_UNROLL
  for (int i = 0; i < 5; ++i) {
    const auto [first, second, centre, width] = mixture_term(i);
    const Real k = inverse_root(width + v), z = (m - centre) * k;
    const Tail tail = normal_tail(magnitude(z), splat(1.f));
    const Real cdf = z > 0.f ? 1.f - tail.mass : tail.mass;
    const Real cdf_m = tail.density * k, cdf_v = -0.5f * cdf_m * z * k;
    r.mean += first * cdf, r.mean_m += first * cdf_m, r.mean_v += first * cdf_v;
    r.var += second * cdf, r.var_m += second * cdf_m, r.var_v += second * cdf_v;
  }
  r.var -= r.mean * r.mean, r.var_m -= 2.f * r.mean * r.mean_m, r.var_v -= 2.f * r.mean * r.mean_v;
  return r;
}

// Far to the left σ(x) ≈ eˣ.
VP_INLINE Response sigmoid_log_normal(Real m, Real v) {
  const Real mean = exponential(m + 0.5f * v), second = exponential(2.f * (m + v));
  const Real var = at_least_zero(second - mean * mean);  // `second` underflows first
  return {mean, var, mean, 0.5f * mean, 2.f * var, second + var};
}

template <class Mask>
VP_INLINE Response choose(Mask first, Response a, Response b) {
  return {first ? a.mean : b.mean,     first ? a.var : b.var,     first ? a.mean_m : b.mean_m,
          first ? a.mean_v : b.mean_v, first ? a.var_m : b.var_m, first ? a.var_v : b.var_v};
}

VP_INLINE Response sigmoid_exact(Real m, Real v) {
  const auto wide = v >= 1.f;
  if (!any(wide)) return sigmoid_narrow(m, v);
  const Real left = -magnitude(m);  // float32 has no digits to spare near 1, so mirror
  Response r = sigmoid_mixture(left, v);
  const auto far = left + 2.5f * v < -5.f;
  if (any(far & wide)) r = choose(far, sigmoid_log_normal(left, v), r);
  r = choose(m > 0.f, {1.f - r.mean, r.var, r.mean_m, -r.mean_v, -r.var_m, r.var_v}, r);
  return any(!wide) ? choose(wide, r, sigmoid_narrow(m, v)) : r;
}

constexpr float kLargest = 1e37f;  // leaves room to scale the argument of a sigmoid

}  // namespace
}  // namespace vp
