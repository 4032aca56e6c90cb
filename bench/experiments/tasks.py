"""Trained and pretrained models, each with inputs to calibrate on and others to measure on."""

import copy
import fnmatch
import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import networks
import torch
import torch.nn.functional as F
from common import cached, fit, parser
from data_files import FASHION_HELP, fashion_mnist, other_images, short_sentences

import vpkernels as vp

DATA_HELP = "folder with mnist/, ptb/ and, unless --fashion is given, fashion-mnist/"
GROUPS = torch.tensor([1, 2, 1, 1, 1, 3, 1, 3, 2, 3])  # tops and dresses; trousers and bags; shoes


class Task(NamedTuple):
    net: torch.nn.Module
    batches: list  # to calibrate on
    test: Any  # one batch, in the same form
    unfamiliar: Any = None  # one batch of another data set
    options: dict = {}  # noqa: RUF012  (of vp.convert)
    samples: int = 1000  # of the reference


def task_options(description):
    options = parser(description, data=DATA_HELP)
    options.add_argument("--fashion", type=Path, help=FASHION_HELP)
    options.add_argument("--models", nargs="+", help="only those whose names start so")
    options.add_argument("--seconds", type=float, default=600, help="the budget of each fit")
    options.add_argument("--sentences", type=int, default=200, help="to fit a text model to")
    return options


def chosen(args, names):
    """The tasks to run. A quick run takes one small model, and downloads nothing."""
    wanted = tuple(args.models or ["MLP" if args.quick else ""])
    names = [name for name in names if not (args.quick and name in HARD_TASKS)]
    for name in (name for name in names if name.startswith(wanted)):
        task = (TASKS | HARD_TASKS)[name](args)
        yield name, task._replace(batches=task.batches[:1]) if args.quick else task


def call(model, batch):
    return model(**batch) if isinstance(batch, dict) else model(batch)


def with_noise(task):
    """A copy of the model as MC dropout runs it."""
    net, patterns = copy.deepcopy(task.net).train(), task.options.get("noise", ["*"])
    for path, module in net.named_modules():
        is_frozen = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
        module.training = not is_frozen and any(fnmatch.fnmatch(path, p) for p in patterns)
    return net


def reference(args, name, task, which="test"):
    """Independent samples, by the plain loop."""
    batch = getattr(task, which)
    inputs = ((), batch) if isinstance(batch, dict) else (batch, None)
    samples, model = (
        4 if args.quick else task.samples,
        vp.convert(task.net, method="forward", check=False, **task.options),
    )
    return cached(
        args.out / f"reference-{name}-{which}-seed{args.seed}.pt",
        lambda: vp.monte_carlo(model, *inputs, samples=samples, seed=args.seed),
    )


def _trained(args, name, make, train):
    @torch.enable_grad()
    def weights():
        torch.manual_seed(args.seed)
        return train(make()).state_dict()

    net = make().eval()
    net.load_state_dict(cached(args.out / f"weights-{name}-seed{args.seed}.pt", weights))
    return net


def _fitted(args, make, loss, inputs, targets, epochs, batch_size=128, rate=2e-3):
    rows = slice(64 if args.quick else None)
    data = inputs[rows], targets[rows], 1 if args.quick else epochs, batch_size
    return _trained(args, make.__name__, make, lambda net: fit(net, loss, *data, lr=rate))


def _fashion(args, part):
    return fashion_mnist(args.fashion or args.data / "fashion-mnist", part)


def _batches(inputs, rows, size):
    return list(inputs[:rows].split(size))


def classifier(make, epochs, rate, args):
    (images, labels), test = _fashion(args, "train"), _fashion(args, "t10k")[0]
    net = _fitted(args, make, F.cross_entropy, images, labels, epochs, rate=rate)
    digits = other_images(args.data, "MNIST")
    return Task(net, _batches(images, 4096, 64), test[:200], digits[:200])


def _noisy(images):
    padded = F.pad(images, (2, 2, 2, 2))
    return padded + 0.2 * torch.randn(padded.shape, generator=torch.Generator().manual_seed(0))


def segmenter(make, args):
    """Each pixel of a noisy image is background, or one of three kinds of article."""
    images, labels = (part[:8000] for part in _fashion(args, "train"))
    classes = (F.pad(images[:, 0], (2, 2, 2, 2)) > 0.1) * GROUPS[labels][:, None, None]
    inputs = _noisy(images)
    net = _fitted(args, make, F.cross_entropy, inputs, classes, 2, 32, 3e-3)
    test, digits = _fashion(args, "t10k")[0][:48], other_images(args.data, "MNIST")[:48]
    return Task(net, _batches(inputs, 512, 8), _noisy(test), _noisy(digits), samples=600)


def large_segmenter(args):
    """The U-Net on mosaics of 8 × 8 articles, which are 256 × 256 pixels."""
    task, test = segmenter(networks.UNet, args), _fashion(args, "t10k")[0]

    def mosaics(images):
        return images.view(-1, 8, 8, 32, 32).transpose(2, 3).reshape(-1, 1, 256, 256)

    batches = mosaics(_noisy(_fashion(args, "train")[0][: 64 * 20])).split(1)
    return Task(task.net, list(batches), mosaics(_noisy(test[:64])), samples=300)


def _thumbnails(args, part):
    return F.adaptive_avg_pool2d(_fashion(args, part)[0], 8).flatten(1)


def small_mlp(args):
    """Reads each image as 8 × 8 pixels."""
    inputs, labels = _thumbnails(args, "train"), _fashion(args, "train")[1]
    net = _fitted(args, networks.SmallMLP, F.cross_entropy, inputs, labels, 4)
    return Task(net, _batches(inputs, 4096, 64), _thumbnails(args, "t10k")[:200])


def seasonal_series(count, steps, seed):
    """Two cycles of random size and phase, a trend and noise, as (count, steps)."""
    generator = torch.Generator().manual_seed(seed)
    uniform = partial(torch.rand, count, 1, generator=generator)
    time = torch.arange(steps)
    cycles = [
        (0.2 + uniform()) * torch.sin(2 * math.pi * (time / period + uniform()))
        for period in (24, 9)
    ]
    trend = (uniform() - 0.5) * (time / steps + 1)
    return sum(cycles) + trend + 0.15 * torch.randn(count, steps, generator=generator)


def forecaster(make, args):
    series = seasonal_series(8000, 72, seed=0)
    net = _fitted(args, make, F.mse_loss, series[:, :48], series[:, 48:], 5, 64, 3e-3)
    return Task(net, _batches(series[:, :48], 2048, 32), seasonal_series(64, 72, seed=1)[:, :48])


def _graph(images):
    """A node for each image, joined to its five nearest neighbours."""
    features = F.avg_pool2d(images, 2).flatten(1)
    nearest = torch.cdist(features, features).topk(6, largest=False).indices[:, 1:]
    own = torch.arange(len(images)).repeat_interleave(5)
    return {"x": features, "edge_index": torch.stack([nearest.flatten(), own])}


def graph_network(args):
    images, labels = _fashion(args, "train")
    graphs = [_graph(part) for part in images[:4800].split(300)]

    def train(net):
        optimiser = torch.optim.Adam(net.parameters(), 5e-3)
        for step in range(2 if args.quick else 400):
            index = step % len(graphs)
            optimiser.zero_grad()
            F.cross_entropy(net(**graphs[index]), labels.split(300)[index]).backward()
            optimiser.step()
        return net

    net = _trained(args, "gcn", networks.gcn, train)
    return Task(net, graphs, _graph(_fashion(args, "t10k")[0][:300]))


def lora_adapter(args):
    """The ViT, adapted to images that lie on their side. Only the adapter's dropout is noise."""
    import peft

    base = classifier(networks.small_vit, 1, 2e-3, args)
    images, labels = (part[:16000] for part in _fashion(args, "train"))
    settings = peft.LoraConfig(r=8, lora_dropout=0.1, target_modules=["qkv", "fc1", "fc2"])

    def lora():
        net = networks.small_vit()
        net.load_state_dict(base.net.state_dict())
        return peft.get_peft_model(net, settings)

    net = _fitted(args, lora, F.cross_entropy, images.mT, labels, 1, rate=5e-3)
    batches, options = [batch.mT for batch in base.batches], {"noise": ["*lora_dropout*"]}
    return Task(net, batches, base.test.mT, options=options)


def logits_of(output):
    return output.logits


class SentenceEmbedding(torch.nn.Module):
    """Mean pooling and unit length, as sentence-transformers does for this model."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids):
        return F.normalize(self.encoder(input_ids=input_ids).last_hidden_state.mean(1), dim=1)


def text_model(name, kind, args, test_rows=16, samples=300):
    """Sentences of the Penn Treebank, batched by length, and others of one length to test."""
    import transformers

    net = getattr(transformers, kind).from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    cased = transformers.AutoTokenizer.from_pretrained("dslim/bert-base-NER").get_vocab()

    parts = "train", "test", "valid"
    encoded = {p: tokenizer(short_sentences(args.data, p, cased))["input_ids"] for p in parts}

    def of_length(part, length):
        return torch.tensor([ids for ids in encoded[part] if len(ids) == length])

    lengths = (10, 12, 14, 18, 20) if args.sentences <= 200 else [*range(9, 15), *range(16, 22)]
    by_length = [of_length("train", length).split(8) for length in lengths]
    in_turns = itertools.chain(*itertools.zip_longest(*by_length))
    batches = [{"input_ids": ids} for ids in in_turns if ids is not None][: args.sentences // 8]
    test = {"input_ids": torch.cat([of_length(p, 15) for p in ("test", "valid")])[:test_rows]}
    if kind == "AutoModel":
        return Task(SentenceEmbedding(net), batches, test, samples=600)
    return Task(net, batches, test, options={"outputs": logits_of}, samples=samples)


def relu_regressor(args):
    series = seasonal_series(8000, 52, seed=0)
    inputs, targets = series[:, :48], series[:, 48:].relu()
    net = _fitted(args, networks.relu_regressor, F.mse_loss, inputs, targets, 5, 64)
    return Task(net, _batches(inputs, 2048, 32), seasonal_series(200, 52, seed=1)[:, :48])


def two_outputs(args):
    """Whether an article is a shoe."""
    (images, labels), test = _fashion(args, "train"), _fashion(args, "t10k")[0]

    def loss(outputs, labels):
        return F.binary_cross_entropy_with_logits(outputs[0][:, 0], (GROUPS[labels] == 3).float())

    net = _fitted(args, networks.TwoOutputs, loss, images, labels, 2, rate=1e-3)
    return Task(net, _batches(images, 4096, 64), test[:200], other_images(args.data, "MNIST")[:200])


def reranker(args):
    """Scores pairs of neighbouring sentences of the Penn Treebank, padded to one length."""
    import transformers

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    net = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def pairs(part, count):
        lines = short_sentences(args.data, part, {})[: count + 1]
        options = {"padding": "max_length", "truncation": True, "max_length": 24}
        return tokenizer(lines[:-1], lines[1:], return_tensors="pt", **options)

    train, starts = pairs("train", args.sentences), range(0, args.sentences, 8)
    batches = [{key: value[i : i + 8] for key, value in train.items()} for i in starts]
    return Task(net, batches, dict(pairs("test", 48)), options={"outputs": logits_of}, samples=300)


TASKS: dict[str, Callable[..., Task]] = {
    "MLP": partial(classifier, networks.deep_mlp, 8, 1e-3),
    "small MLP": small_mlp,
    "small CNN": partial(classifier, networks.small_cnn, 2, 2e-3),
    "CNN with Dropout2d": partial(classifier, networks.channel_dropout_cnn, 3, 2e-3),
    "LSTM, tied masks": partial(classifier, networks.RowLSTM, 3, 2e-3),
    "TCN forecaster": partial(forecaster, networks.TCN),
    "LSTM forecaster": partial(forecaster, networks.LSTMForecaster),
    "U-Net": partial(segmenter, networks.UNet),
    "U-Net, 256 × 256": large_segmenter,
    "SegResNet": partial(segmenter, networks.segresnet),
    "GCN": graph_network,
    "ViT, stochastic depth": partial(classifier, networks.small_vit, 1, 2e-3),
    "LoRA adapter": lora_adapter,
    "MiniLM embedding": partial(text_model, "sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "DistilBERT, SST-2": partial(
        text_model,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "BERT-base NER": partial(text_model, "dslim/bert-base-NER", "AutoModelForTokenClassification"),
    "distilgpt2": partial(text_model, "distilbert/distilgpt2", "AutoModelForCausalLM", test_rows=4),
}
HARD_TASKS: dict[str, Callable[..., Task]] = {
    "MLP with input dropout": partial(classifier, networks.input_dropout_mlp, 3, 1e-3),
    "regressor that ends in ReLU": relu_regressor,
    "a logit and 256 features": two_outputs,
    "MiniLM reranker": reranker,
}
"""Models whose outputs are hard to judge."""
PRETRAINED = (
    "MiniLM embedding",
    "DistilBERT, SST-2",
    "BERT-base NER",
    "distilgpt2",
    "MiniLM reranker",
)
