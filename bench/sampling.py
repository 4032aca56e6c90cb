"""The time of 30 samples by our method, by hand, by the rivals that are installed, and a loop."""

import importlib.util
from functools import partial

import baselines
import tables
import torch
from experiments import networks

import vpkernels as vp
from vpkernels._bench.rivals import mc_done_well
from vpkernels._bench.timing import median_seconds, settle_the_allocator

SAMPLES = 30
MODELS = {  # and whether the rivals find all of their noise
    "MLP": (networks.deep_mlp, True),
    "small CNN": (networks.small_cnn, True),
    "paper's CNN": (networks.paper_cnn, True),
    "CNN with Dropout2d": (networks.channel_dropout_cnn, True),
    "LSTM": (networks.RowLSTM, False),
    "TransformerEncoder": (networks.RowTransformer, False),
}


@torch.no_grad()
def timed(make, suits_rivals, batch):
    net, x = make().eval(), torch.rand(batch, 1, 28, 28)
    vp.propagate(net, False)
    done_well = mc_done_well(net)
    estimators = {
        "plain": net,
        "sampling": vp.convert(net, check=False, method="sampling", samples=SAMPLES),
        "done well": lambda x: done_well(x, SAMPLES),
        "loop": baselines.mc_loop(net, SAMPLES),
    }
    if suits_rivals and importlib.util.find_spec("baal"):
        estimators["baal"] = baselines.mc_baal(net, SAMPLES)
        estimators["baal, cached"] = baselines.mc_baal_cached(net, SAMPLES)
    if suits_rivals and importlib.util.find_spec("torch_uncertainty"):
        estimators["torch-uncertainty"] = baselines.mc_torch_uncertainty(net, SAMPLES)
    estimators["sampling"](x)  # the first call checks the noise
    return median_seconds({name: partial(estimate, x) for name, estimate in estimators.items()}, 5)


if __name__ == "__main__":
    settle_the_allocator()
    work = [(name, 200) for name in MODELS] + [("MLP", 1), ("small CNN", 1)]
    found = {f"{name}, batch {batch}": timed(*MODELS[name], batch) for name, batch in work}
    print(tables.sampling(found))
