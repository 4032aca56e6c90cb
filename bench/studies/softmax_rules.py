"""Compare rules for the moments of a softmax with sampling, and print a table of their errors."""

import math

import torch

import vpkernels as vp


def with_linearised_var(p, v):
    return p, p * p * (v * (1 - 2 * p) + (p * p * v).sum(-1, keepdim=True))


def probit(m, v):
    scale = 1 + math.pi / 8 * v
    return with_linearised_var((m * scale.rsqrt()).softmax(-1), v / scale)


def pairwise(m, v):
    """Daunizeau (2017): 1 / E[yᵢ] = 2 − K + Σ_{j≠i} 1 / E[σ(zᵢ − zⱼ)]. It costs K² sigmoids."""
    inverse = []
    for own_m, own_v in zip(m.split(100, -1), v.split(100, -1), strict=True):
        gaps = (own_m[..., None] - m[:, None]) / (
            1 + 0.368 * (own_v[..., None] + v[:, None])
        ).sqrt()
        inverse.append((-gaps).exp().sum(-1))
    p = 1 / torch.cat(inverse, -1)
    return with_linearised_var(p / p.sum(-1, keepdim=True), v / (1 + 0.368 * v))


def log_normal(m, v):
    p = (m + v / 2).softmax(-1)
    return with_linearised_var(p, v.expm1())


def ours(m, v):
    return tuple(vp.functional.softmax(vp.Moments(m, v)))


def sampled(m, v, chunks=20):
    first = second = 0
    for _ in range(chunks):
        draws = (m + v.sqrt() * torch.randn(500, *m.shape)).softmax(-1).double()
        first, second = first + draws.mean(0) / chunks, second + draws.square().mean(0) / chunks
    return first, second - first * first


def main():
    torch.manual_seed(0)
    rules = [probit, pairwise, log_normal, ours]
    print("Total variation distance of the means / relative error of the vector of stds\n")
    print("| classes | logit variance |", " | ".join(rule.__name__ for rule in rules), "|")
    print("| --- " * (2 + len(rules)) + "|")
    for classes, rows in ((10, 64), (10000, 2)):
        for scale in (0.1, 1, 4, 25):
            m, v = 2 * torch.randn(rows, classes), scale * (0.5 + torch.rand(rows, classes))
            mean, var = sampled(m, v)
            cells = []
            for p, p_var in (rule(m, v) for rule in rules):
                std_error = (p_var.clamp_min(0).sqrt() - var.sqrt()).norm() / var.sqrt().norm()
                cells.append(f"{(p - mean).abs().sum(-1).mean() / 2:.3f} / {std_error:.2g}")
            print(f"| {classes} | {scale} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
