"""Per-token uncertainty of a pretrained BERT that tags names. Downloads 430 MB."""

import itertools

import matplotlib.pyplot as plt
import torch
import transformers
from _shared import options, save

import vpkernels as vp

args = options(__doc__, "named_entities")
name = "dslim/bert-base-NER"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
layers = {"num_hidden_layers": 1} if args.quick else {}
net = transformers.AutoModelForTokenClassification.from_pretrained(name, **layers)

# Use a few hundred sentences of your own text here. They need no labels.
subjects = ["Siemens", "The Red Cross", "Marie Curie", "A team from Kenya", "The mayor", "Chelsea"]
actions = ["opened an office in", "was seen leaving", "wrote twice about", "lost money on"]
objects = ["Lisbon.", "the Amazon.", "Ford last year.", "a small farm.", "Georgia in May."]
sentences = [" ".join(words) for words in itertools.product(subjects, actions, objects)]
order = torch.randperm(len(sentences))[: 2 if args.quick else None]
batches = [
    tokenizer([sentences[i] for i in rows], padding=True, return_tensors="pt")
    for rows in order.split(8)
]

model = vp.convert(net)
vp.calibrate(model, batches, per="channel", seconds=2 * args.seconds)
text = tokenizer("Jordan told Paris Hilton that Apple would move to Turkey.", return_tensors="pt")
with torch.no_grad():
    result = model.classify(**text)

tokens = tokenizer.convert_ids_to_tokens(text["input_ids"][0])
tags = [net.config.id2label[int(i)] for i in result.probabilities[0].argmax(1)]
figure, axis = plt.subplots(figsize=(10, 3.4), layout="constrained")
axis.bar(range(len(tokens)), result.mutual_information[0])
axis.set_xticks(range(len(tokens)), [f"{a}\n{b}" for a, b in zip(tokens, tags, strict=True)])
axis.set(ylabel="mutual information (nats)")
save(figure, args)
