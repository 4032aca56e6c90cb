"""The time of 30 samples at batch 200: our method, by hand, baal (if installed) and a loop."""

import importlib.util
from functools import partial

import baselines
import measure
import tables
import torch
from experiments import networks

import vpkernels as vp

SAMPLES = 30
MODELS = {  # and whether baal finds all of their noise
    "MLP": (networks.deep_mlp, True),
    "small CNN": (networks.small_cnn, True),
    "paper's CNN": (networks.paper_cnn, True),
    "CNN with Dropout2d": (networks.channel_dropout_cnn, True),
    "LSTM": (networks.RowLSTM, False),
    "TransformerEncoder": (networks.RowTransformer, False),
}


@torch.no_grad()
def timed(make, suits_baal):
    net, x = make().eval(), torch.rand(200, 1, 28, 28)
    vp.propagate(net, False)
    estimators = {
        "plain": net,
        "sampling": vp.convert(net, check=False, method="sampling", samples=SAMPLES),
        "done well": baselines.mc_done_well(net, SAMPLES),
        "loop": baselines.mc_loop(net, SAMPLES),
    }
    if suits_baal and importlib.util.find_spec("baal"):
        estimators["baal"] = baselines.mc_baal(net, SAMPLES)
    estimators["sampling"](x)  # the first call checks the noise
    race = measure.Race({name: partial(estimate, x) for name, estimate in estimators.items()})
    for _ in range(9):
        race.lap()
    return race.medians()


if __name__ == "__main__":
    print(tables.sampling({name: timed(*settings) for name, settings in MODELS.items()}))
