// The norms and softmax, which each work on one group of values at a time, for host and device.
//
// Each backend has a `Group`, which spreads the values over its lanes:
//   each(f)                f(place) for every value
//   fold(start, f, merge)  merges every f(place), and gives the result to all of the group's lanes
// A place has read(array), write(array, x) and of_channel(array).
#pragma once

#include "curves.h"

namespace vp {
namespace {

template <int count, class Group, class Terms>
VP_INLINE Reals<count> sum(const Group& group, Terms terms) {
  return group.fold(Reals<count>{}, terms, [](Reals<count> a, const Reals<count>& b) {
    VP_UNROLL
    for (int i = 0; i < count; ++i) a.at[i] += b.at[i];
    return a;
  });
}

// With y the standardised mean: `first` is the average of y v, and `second` that of y² v.
struct Statistics {
  Real centre, noise, scale, first, second;
  float through_centre, through_scale;  // 1 / n, or 0 for a dependence that is left out

  // The variance of the linearisation (I − 1/n − y yᵀ/n) x.
  VP_INLINE Real variance(Real y, Real v) const {
    return v + through_centre * (noise - 2.f * v + 2.f * y * first) + through_scale * y * y * (second - 2.f * v);
  }
};

template <class Group>
VP_INLINE Statistics statistics(const NormProblem& p, const Group& group) {
  const float share = 1.f / float(p.groups.channels * p.groups.positions);
  const Reals<2> plain = sum<2>(group, [&](auto at) { return Reals<2>{at.read(p.mean), checked_variance(at.read(p.var))}; });
  const Real centre = p.is_centred ? share * plain.at[0] : splat(0.f), noise = share * plain.at[1];
  const Reals<3> spread = sum<3>(group, [&](auto at) {
    const Real c = at.read(p.mean) - centre, weighted = c * at.read(p.var);
    return Reals<3>{c * c, weighted, c * weighted};
  });
  const Real scale = 1.f / root(share * spread.at[0] + (p.is_centred ? 1.f - share : 1.f) * noise + p.eps);
  const float exact = p.is_rough ? 0.f : share;
  return {centre, noise, scale, share * scale * spread.at[1], share * scale * scale * spread.at[2],
          p.is_centred ? exact : 0.f, exact};
}

template <class Group>
VP_INLINE void forward(const NormProblem& p, const Group& group) {
  const Statistics s = statistics(p, group);
  group.each([&](auto at) {
    const Real y = (at.read(p.mean) - s.centre) * s.scale, w = p.weight ? at.of_channel(p.weight) : splat(1.f);
    const Real gain = w * s.scale;
    at.write(p.out_mean, p.bias ? w * y + at.of_channel(p.bias) : w * y);
    at.write(p.out_var, gain * gain * at_least_zero(s.variance(y, at.read(p.var))));
  });
}

template <class Group>
VP_INLINE void backward(const NormProblem& p, const Group& group) {
  const Statistics s = statistics(p, group);
  const float share = 1.f / float(p.groups.channels * p.groups.positions), kc = s.through_centre, ks = s.through_scale;
  struct Element {
    Real y, v, w, by_variance, by_y;  // by_y leaves out what passes through `first` and `second`
  };
  const auto element = [&](auto at) {
    const Real y = (at.read(p.mean) - s.centre) * s.scale, v = at.read(p.var);
    const Real w = p.weight ? at.of_channel(p.weight) : splat(1.f), gain = w * s.scale, h = gain * gain * at.read(p.grad_var);
    return Element{y, v, w, h, w * at.read(p.grad_mean) + 2.f * h * (kc * s.first + ks * y * (s.second - 2.f * v))};
  };
  const Reals<5> sums = sum<5>(group, [&](auto at) {
    const auto [y, v, w, h, by_y] = element(at);
    return Reals<5>{h, h * y, h * y * y, by_y, 2.f * h * s.variance(y, v) + by_y * y};
  });
  const Real by_noise = kc * share * sums.at[0], by_first = 2.f * kc * share * sums.at[1], by_second = ks * share * sums.at[2];
  const Real by_centre = p.is_centred ? share * sums.at[3] + by_first * s.noise + 2.f * by_second * s.first : splat(0.f);
  const Real by_log_scale = share * sums.at[4] + by_first * s.first + 2.f * by_second * s.second;
  const Real to_every_var = by_noise - 0.5f * (p.is_centred ? 1.f - share : 1.f) * s.scale * s.scale * by_log_scale;
  group.each([&](auto at) {
    const auto [y, v, w, h, by_y] = element(at);
    at.write(p.out_mean, s.scale * (by_y + v * (by_first + 2.f * by_second * y) - by_centre - by_log_scale * y));
    at.write(p.out_var, h * (1.f - 2.f * (kc + ks * y * y)) + y * (by_first + by_second * y) + to_every_var);
    if (p.to_weight)
      at.write(p.to_weight, at.read(p.grad_mean) * y + 2.f * w * s.scale * s.scale * s.variance(y, v) * at.read(p.grad_var));
  });
}

constexpr float kMasked = -1e30f;  // stands in for a logit of −∞, which has no differences
constexpr float kLeastShare = 1e-30f;

VP_INLINE Real greater(Real a, Real b) { return a < b ? b : a; }
VP_INLINE Real lesser(Real a, Real b) { return b < a ? b : a; }  // both keep a NaN in `a`

// Sums of exp(x) over all of a group but one. Subtracting a term from the total would lose the rest
// beside a largest term that stands apart. So `rest` sums all but the largest, in units of a pivot:
// the second largest if the largest stands apart, and else the largest.
struct Others {
  Real largest, pivot, ratio, rest;  // ratio = exp(pivot − largest)

  static VP_INLINE Others of(Real largest, Real second) {
    const Real pivot = largest - second > 1.f ? second : largest;
    return Others{largest, pivot, exponential(pivot - largest), splat(0.f)};
  }

  // The floor, which only the rounding of huge logits can reach, keeps each logarithm finite.
  VP_INLINE void set_total(Real of_terms) { rest = greater(of_terms - 1.f, splat(0.36f)); }

  // Not by equality, since two passes may round one logit differently.
  VP_INLINE auto is_apart(Real x) const { return (largest > pivot) & (x > 0.5f * (largest + pivot)); }
  VP_INLINE Real term(Real x) const { return exponential(lesser(x, pivot) - pivot); }
  // The sum without x: in units of the pivot if x stands apart, and else of the largest.
  VP_INLINE Real without(Real x) const { return is_apart(x) ? rest : 1.f + ratio * (rest - term(x)); }
  VP_INLINE Real log_without(Real x) const { return (is_apart(x) ? pivot : largest) + logarithm(without(x)); }

  // What x adds to the two sums of `pulled_back`, given the gradient by its own log_without.
  VP_INLINE Reals<2> shares(Real x, Real grad) const {
    const Real share = grad / without(x), zero = splat(0.f);
    return {is_apart(x) ? zero : share, is_apart(x) ? share : zero};
  }

  // The gradient by x, through the log_without of all others.
  VP_INLINE Real pulled_back(Real x, Real grad, Real of_the_rest, Real of_the_one_apart) const {
    return is_apart(x) ? of_the_rest : term(x) * (ratio * (of_the_rest - grad / without(x)) + of_the_one_apart);
  }
};

// A logit less the largest, and the logarithms of its exponential's mean and variance.
struct Logit {
  Real mean, var, share, log_mean, log_var;  // share = 1 − exp(−var)
};

// A logit's lead over the rest, whose sum is taken as log-normal.
struct Lead {
  Gaussian moments;
  Real slope;  // of the rest's variance, by the logarithm of the sum's relative variance
};

struct Logits {
  const SoftmaxProblem& p;
  Real top, ceiling;
  Others means, vars;

  template <class Place>
  VP_INLINE Logit operator()(Place at) const {
    const Real m = greater(at.read(p.mean) - top, splat(kMasked)), v = checked_variance(at.read(p.var));
    const Real share = kLeastShare - exponential_less_one(-v), log_mean = m + 0.5f * v;
    return {m, v, share, log_mean, 2.f * log_mean + (v + logarithm(share))};
  }

  // The same, once `logits` has left log_var in the outputs. The compiler drops the unused share.
  template <class Place>
  VP_INLINE Logit kept(Place at) const {
    Logit x = (*this)(at);
    x.log_var = at.read(p.out_var);
    return x;
  }

  VP_INLINE Lead lead(Logit x) const {
    const Real log_total = means.log_without(x.log_mean);
    const Point spread = ramp(vars.log_without(x.log_var) - 2.f * log_total);
    // Among masked logits the sums are rounding noise; no rest varies more than its terms.
    const Real rest_var = lesser(spread.value, ceiling);
    return {{x.mean - log_total + 0.5f * rest_var, x.var + rest_var}, spread.slope};
  }

  // σ(lead), or its logarithm −softplus(−lead).
  VP_INLINE Response squashed(Gaussian lead) const {
    if (!p.is_log) return scaled_sigmoid({Function::sigmoid, Approx::exact}, lead);
    const Response r = softplus(-lead.mean, lead.var);
    return {-r.mean, r.var, r.mean_m, -r.mean_v, -r.var_m, r.var_v};
  }
};

template <class Group>
VP_INLINE Logits logits(const SoftmaxProblem& p, const Group& group) {
  const Real lowest = splat(-__builtin_inff());
  const Reals<2> tops = group.fold(
      Reals<2>{lowest, lowest}, [&](auto at) { return Reals<2>{at.read(p.mean), at.read(p.var)}; },
      [](Reals<2> a, Reals<2> b) { return Reals<2>{greater(a.at[0], b.at[0]), greater(a.at[1], b.at[1])}; });
  Logits x = {p, tops.at[0], tops.at[1]};
  const Reals<4> two = group.fold(
      Reals<4>{lowest, lowest, lowest, lowest},
      [&](auto at) {
        const Logit logit = x(at);
        at.write(p.out_var, logit.log_var);
        return Reals<4>{logit.log_mean, lowest, logit.log_var, lowest};
      },
      [](Reals<4> a, const Reals<4>& b) {  // the largest and the second largest of each
        VP_UNROLL
        for (int i = 0; i < 4; i += 2) {
          a.at[i + 1] = greater(greater(a.at[i + 1], b.at[i + 1]), lesser(a.at[i], b.at[i]));
          a.at[i] = greater(a.at[i], b.at[i]);
        }
        return a;
      });
  x.means = Others::of(two.at[0], two.at[1]), x.vars = Others::of(two.at[2], two.at[3]);
  const Reals<2> rests = sum<2>(group, [&](auto at) {
    const Logit logit = x.kept(at);
    return Reals<2>{x.means.term(logit.log_mean), x.vars.term(logit.log_var)};
  });
  x.means.set_total(rests.at[0]), x.vars.set_total(rests.at[1]);
  return x;
}

// Writes each lead's squashed moments to the outputs, and returns the sum of the means. The two
// passes keep each chain of operations short enough for a processor to overlap it with the next.
template <class Group>
VP_INLINE Real squash(const Logits& x, const Group& group) {
  const SoftmaxProblem& p = x.p;
  group.each([&](auto at) {
    const Gaussian lead = x.lead(x.kept(at)).moments;
    at.write(p.out_mean, lead.mean), at.write(p.out_var, lead.var);
  });
  return sum<1>(group, [&](auto at) {
           const Response r = x.squashed({at.read(p.out_mean), at.read(p.out_var)});
           at.write(p.out_mean, r.mean), at.write(p.out_var, r.var);
           return Reals<1>{r.mean};
         }).at[0];
}

constexpr float kEpsilon = 1.1920929e-7f;

// The most that a probability with this mean can vary. Near 1 the difference is rounding.
VP_INLINE Real most_variance(Real mean) { return mean * greater(1.f - mean, splat(kEpsilon)); }

template <class Group>
VP_INLINE void forward(const SoftmaxProblem& p, const Group& group) {
  const Real k = 1.f / squash(logits(p, group), group);
  if (p.is_log) return;
  group.each([&](auto at) {
    const Real mean = capped(k * at.read(p.out_mean), 1.f);
    at.write(p.out_mean, mean), at.write(p.out_var, lesser(k * k * at.read(p.out_var), most_variance(mean)));
  });
}

// The outputs hold the squashed moments, then the gradients by the leads, and at last those by the logits.
template <class Group>
VP_INLINE void backward(const SoftmaxProblem& p, const Group& group) {
  const Logits x = logits(p, group);
  const Real k = p.is_log ? splat(1.f) : 1.f / squash(x, group), zero = splat(0.f);
  const auto by_normalised = [&](auto at) {
    const Gaussian grad = {at.read(p.grad_mean), at.read(p.grad_var)};
    if (p.is_log) return grad;
    const Real mean = k * at.read(p.out_mean), most_m = 1.f - mean < kEpsilon ? splat(kEpsilon) : 1.f - 2.f * mean;
    const auto is_held = most_variance(mean) < k * k * at.read(p.out_var);
    return Gaussian{is_held ? grad.mean + most_m * grad.var : grad.mean, is_held ? zero : grad.var};
  };
  const Real by_log_total = p.is_log ? zero : sum<1>(group, [&](auto at) {
    const Gaussian grad = by_normalised(at);
    return Reals<1>{k * (grad.mean * at.read(p.out_mean) + 2.f * k * grad.var * at.read(p.out_var))};
  }).at[0];
  const auto by_logarithms = [](Lead lead, Gaussian by_lead) {  // of the rest's mean and of its variance
    const Real by_log_var = (0.5f * by_lead.mean + by_lead.var) * lead.slope;
    return Gaussian{-by_lead.mean - 2.f * by_log_var, by_log_var};
  };
  const Reals<4> sums = sum<4>(group, [&](auto at) {
    const Logit logit = x(at);
    const Lead lead = x.lead(logit);
    const Gaussian grad = by_normalised(at);
    const Gaussian by_lead = pull_back(x.squashed(lead.moments), {k * (grad.mean - by_log_total), k * k * grad.var});
    at.write(p.out_mean, by_lead.mean), at.write(p.out_var, by_lead.var);
    const Gaussian by_logs = by_logarithms(lead, by_lead);
    const Reals<2> of_means = x.means.shares(logit.log_mean, by_logs.mean), of_vars = x.vars.shares(logit.log_var, by_logs.var);
    return Reals<4>{of_means.at[0], of_means.at[1], of_vars.at[0], of_vars.at[1]};
  });
  group.each([&](auto at) {
    const Logit logit = x(at);
    const Gaussian by_lead = {at.read(p.out_mean), at.read(p.out_var)}, by_logs = by_logarithms(x.lead(logit), by_lead);
    const Real by_log_mean = x.means.pulled_back(logit.log_mean, by_logs.mean, sums.at[0], sums.at[1]);
    const Real by_log_var = x.vars.pulled_back(logit.log_var, by_logs.var, sums.at[2], sums.at[3]);
    at.write(p.out_mean, by_lead.mean + by_log_mean + 2.f * by_log_var);
    at.write(p.out_var, by_lead.var + 0.5f * by_log_mean + by_log_var * (1.f + 1.f / logit.share));
  });
}

}  // namespace
}  // namespace vp
