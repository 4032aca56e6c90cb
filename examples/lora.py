"""The uncertainty of a LoRA adapter alone: a digit classifier, adapted to mirrored images."""

import matplotlib.pyplot as plt
import peft
import torch
import torch.nn.functional as F
from _shared import digits, options, save, train
from torch import nn

import vpkernels as vp

args = options(__doc__, "lora")
(images, labels), steps = digits(), 3 if args.quick else 600
base = nn.Sequential(
    nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
)
train(base, F.cross_entropy, images[:1300], labels[:1300], steps)
net = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_dropout=0.1, target_modules=["1", "4"]))
mirrored = images.flip(-1)
train(net, F.cross_entropy, mirrored[:1300], labels[:1300], steps, rate=1e-2)

batches = mirrored[: 64 if args.quick else 1280].split(64)
model = vp.auto(net, batches, noise=["*lora_dropout*"], seconds=args.seconds)  # not the base's
print(model.report)
with torch.no_grad():
    result = model.classify(mirrored[1300:])

is_right = result.probabilities.argmax(1) == labels[1300:]
figure, axis = plt.subplots(figsize=(6, 4), layout="constrained")
for name, rows in (("right", is_right), ("wrong", ~is_right)):
    axis.hist(result.mutual_information[rows], 20, density=True, alpha=0.6, label=name)
axis.set(xlabel="mutual information of the adapter (nats)", ylabel="density")
axis.legend()
save(figure, args)
