"""Fit the polynomials for the standard normal's tail that the kernels use, and print them.

With Q = Φ(−a) and g = φ(a) − a Q:
- Mills' ratio Q / φ is t · P(t) with t = 1 / (1 + a/4), which has the right 1/a decay.
- The forward ReLU needs less, and takes log₂ g and 1 / (Q/g − a) directly as polynomials in a.
"""

import numpy as np
from scipy.special import erfcx


def mills_ratio(a):
    return np.sqrt(np.pi / 2) * erfcx(a / np.sqrt(2))


def minimax(name, x, y, tolerance, degree):
    """Lawson's iteration: least squares, reweighted until the errors are level."""
    weights = np.ones_like(x)
    for _ in range(100):
        coefficients = np.polyfit(x, y, degree, w=np.sqrt(weights) / tolerance)
        errors = np.abs(np.polyval(coefficients, x) - y) / tolerance
        weights *= errors / (weights @ errors) + 1e-9
    print(f"{name}: largest error {errors.max():.2g} of the tolerance; lowest power first:")
    print("   ", ", ".join(f"{c:.9g}" for c in coefficients[::-1]))


def main():
    t = 0.625 + 0.375 * np.cos(np.linspace(0, np.pi, 2000))  # a from 0 to 12
    quotient = mills_ratio(4 * (1 / t - 1)) / t
    coefficients = np.polyfit(t, quotient, 7, w=1 / quotient)
    error = np.abs(np.polyval(coefficients, t) / quotient - 1).max()
    print(f"P: largest relative error {error:.2g}; lowest power first:")
    print("   ", ", ".join(f"{c:.9g}" for c in coefficients[::-1]))

    a = np.linspace(0, 12, 4001)
    ratio = mills_ratio(a)
    g = np.exp(-a * a / 2) / np.sqrt(2 * np.pi) * (1 - a * ratio)
    minimax("log₂ g", a, np.log2(g), np.minimum(2e-6 + 2e-7 / g, 0.02), 7)
    inverse = 1 / (ratio / (1 - a * ratio) - a)
    minimax("1 / (Q/g − a)", a, inverse, inverse * np.minimum(2e-5 + 2e-7 / g, 0.02), 4)


if __name__ == "__main__":
    main()
