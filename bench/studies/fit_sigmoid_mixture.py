"""Fit the mixture behind the exact sigmoid rule for std ≥ 1, and print its constants.

σ(x) ≈ Σ aᵢ Φ(bᵢ (x − dᵢ)) and σ(x)² ≈ Σ cᵢ Φ(bᵢ (x − dᵢ)) share five terms, so five values of Φ
give both moments. The terms lie symmetrically about 0, which makes the mean exactly ½ at m = 0,
and every cᵢ is positive, which keeps the variance positive in the tails.

The same terms serve the softplus. Its square is fitted by their second integrals and by themselves.
"""

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, ndtr, softmax


def integrate(mean, std, f=expit, reach=10):
    z = np.linspace(-reach, reach, 8001)
    weights = softmax(-z * z / 2)
    values = f(mean[:, None] + std[:, None] * z)
    first = values @ weights
    return first, np.sqrt((values - first[:, None]) ** 2 @ weights)


def terms(free):
    a = softmax(free[[0, 1, 1, 2, 2]])
    b = np.exp(free[[3, 4, 4, 5, 5]])
    d = np.array([0, free[6], -free[6], free[7], -free[7]])
    return a, b, d, softmax(free[8:13])


def mixture(free, mean, std):
    a, b, d, c = terms(free)
    cdf = ndtr((mean[:, None] - d) / np.sqrt(b**-2 + std[:, None] ** 2))
    return cdf @ a, np.sqrt(np.maximum(cdf @ c - (cdf @ a) ** 2, 1e-30))


def squared_softplus(a, d, width):
    """The weights of each term's second integral and of the term itself, by least squares.

    Those of the integrals sum to 1, since softplus² tends to x². The far tail has its own rule.
    """
    grid = np.meshgrid(np.linspace(-16, 0, 49), [1, 1.2, 1.5, 2, 3, 5, 10, 30])
    mean, std = (axis[grid[0] + 2.5 * grid[1] ** 2 >= -5] for axis in grid)
    true_std = integrate(mean, std, lambda x: np.logaddexp(0, x), reach=12)[1]
    gap, total = mean[:, None] - d, np.sqrt(std[:, None] ** 2 + width)
    step = ndtr(gap / total)
    line = gap * step + total * np.exp(-0.5 * (gap / total) ** 2) / np.sqrt(2 * np.pi)
    tolerance = 2 * true_std * (1e-2 * true_std + 1e-4)
    basis = np.c_[gap * line + total**2 * step, step] / tolerance[:, None]
    target = (true_std**2 + (line @ a) ** 2) / tolerance
    constraint = 1e6 * np.repeat([1.0, 0.0], 5)
    return np.linalg.lstsq(np.r_[basis, [constraint]], np.r_[target, 1e6])[0].reshape(2, 5).T


def main():
    grid = np.meshgrid(np.linspace(-14, 0, 43), [1, 1.2, 1.5, 2, 3, 5, 10, 30])
    mean, std = (axis.ravel() for axis in grid)
    true_mean, true_std = integrate(mean, std)

    def errors(free):
        """In units of the tolerance, which for the std is tighter than the one promised."""
        fit_mean, fit_std = mixture(free, mean, std)
        return np.r_[(fit_mean - true_mean) / 1e-4, (fit_std - true_std) / (1e-2 * true_std + 1e-4)]

    rng = np.random.default_rng(0)
    centre = np.r_[0, 0, -2, -0.5, -0.1, -0.6, 0.8, 2, 0, 0, -2, 0, -6]
    starts = centre + 0.6 * rng.standard_normal((24, 13))
    best = min((least_squares(errors, x, max_nfev=300) for x in starts), key=lambda fit: fit.cost)
    print("largest error, as a share of the tolerance:", np.abs(best.fun).max())
    a, b, d, c = terms(best.x)
    print("(a, c, d, 1/b²)")
    for row in zip(a, c, d, b**-2, strict=True):
        print("({:.9g}, {:.9g}, {:.9g}, {:.9g}),".format(*row))
    print("softplus²")
    for row in squared_softplus(a, d, b**-2):
        print("({:.9g}, {:.9g}),".format(*row))


if __name__ == "__main__":
    main()
