"""Stratified against independent masks, on the trained models that experiments/methods.py saved."""

import sys
from pathlib import Path

import torch

import vpkernels as vp
from vpkernels._convert.methods.sampling import method

sys.path.append(str(Path(__file__).parent.parent / "experiments"))
import networks
from common import parser, start, std_error
from data_files import fashion_mnist

REPEATS = 40
args = start(parser(__doc__, data="folder with Fashion-MNIST's four idx files"))
x, default = fashion_mnist(args.data, "t10k")[0][:64], method._MOST_STRATIFIED
for make in (networks.deep_mlp, networks.small_cnn, networks.channel_dropout_cnn):
    saved, net = torch.load(args.out / f"methods-{make.__name__}-seed{args.seed}.pt"), make()
    net.load_state_dict(saved["weights"])
    truth, model = saved["reference"], vp.convert(net, method="sampling", samples=10)
    for name, most in (("independent", 0), ("stratified", default)):
        method._MOST_STRATIFIED = most
        runs = [model(x) for _ in range(REPEATS)]
        of_mean = (
            torch.stack([(y.mean - truth.mean) / truth.std for y in runs]).square().mean().sqrt()
        )
        of_std = sum(std_error(y, truth) for y in runs) / REPEATS
        print(f"{make.__name__:20} {name:12} mean error {of_mean:.3f}, std error {of_std:.3f}")
