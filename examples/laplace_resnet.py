"""A pretrained ResNet without dropout, through a last-layer Laplace posterior. Downloads 47 MB."""

import matplotlib.pyplot as plt
import timm
import torch
from _shared import options, save
from laplace import Laplace
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

import vpkernels as vp

args = options(__doc__, "laplace_resnet")
net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
normalise = v2.Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
crop, count = v2.RandomResizedCrop(64 if args.quick else 160), 8 if args.quick else 256
temple, flower = (
    torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images
)


def crops(photo, count):
    return torch.stack([normalise(crop(photo)) for _ in range(count)])


# Use your own training set here. This one shows a temple, and keeps its ten likeliest classes.
images = crops(temple, count)
with torch.no_grad():
    kept, head = net(images).mean(0).topk(10).indices, torch.nn.Linear(512, 10)
    head.load_state_dict({name: values[kept] for name, values in net.fc.state_dict().items()})
    net.fc = head
    labels = net(images).argmax(1)

posterior = Laplace(net, "classification", "last_layer", "diag", prior_precision=100.0)
posterior.fit(DataLoader(TensorDataset(images, labels), 32))
model = vp.convert(net, weight_var=posterior.posterior_variance)

figure, axis = plt.subplots(figsize=(7, 3.4), layout="constrained")
for name, photo in {"the temple, as in training": temple, "a flower": flower}.items():
    with torch.no_grad():
        axis.hist(
            model.classify(crops(photo, count // 2)).mutual_information, alpha=0.6, label=name
        )
print(model.report)
axis.set(xlabel="mutual information (nats)", ylabel="crops")
axis.legend()
save(figure, args)
