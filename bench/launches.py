"""How many ops a call runs, each of which is at least one launch on a GPU. It needs no GPU."""

import torch
import transformers
from torch import nn

import vpkernels as vp
from vpkernels._compat import OpHook

# These launch nothing, except that only a CPU takes its square roots in two steps.
FREE = "empty", "new_empty", "_unsafe_view", "_local_scalar", "detach", "full.", "reciprocal_"


@torch.no_grad()
def launches(call):
    ops = []

    def note(op, args, kwargs):
        ops.extend([op] * (not (op.is_view or op.__name__.startswith(FREE))))
        return op(*args, **kwargs)

    call()
    with OpHook(note):
        call()
    return len(ops)


def main():
    bert = transformers.BertForTokenClassification(transformers.BertConfig()).eval()
    ids, features = torch.randint(1000, (2, 8)), torch.randn(32, 512)
    model = vp.convert(bert, method="forward", check=False, outputs=lambda output: output.logits)
    vp.calibrate(model, [ids], per="channel", samples=4, seconds=1e-3, progress=False)
    head = nn.Sequential(nn.Dropout(), nn.Linear(512, 1000))
    classifier = vp.convert(head, method="forward", check=False)
    print("BERT-base, plain:", launches(lambda: bert(ids)))
    print("BERT-base, calibrated per channel:", launches(lambda: model(ids)))
    print("classify, 1,000 classes:", launches(lambda: classifier.classify(features)))


if __name__ == "__main__":
    main()
