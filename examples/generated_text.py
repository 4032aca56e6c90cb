"""Generate text with a plain language model, then score each token at once. Downloads 350 MB."""

import matplotlib.pyplot as plt
import torch
import transformers
from _shared import options, save

import vpkernels as vp

args = options(__doc__, "generated_text")
name, layers = "distilbert/distilgpt2", {"n_layer": 1} if args.quick else {}
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
net = transformers.AutoModelForCausalLM.from_pretrained(name, **layers).eval()

# Generation is the plain model's own work. The converter comes in afterwards.
prompt = tokenizer("The capital of France is", return_tensors="pt")
ids = net.generate(**prompt, max_new_tokens=4 if args.quick else 20, repetition_penalty=1.3)

model = vp.convert(net, seed=0)  # for many texts, use vp.auto(net, batches, class_dim=-1)
with torch.no_grad():
    result = model.classify(ids, use_cache=False)
print(model.report)

# The logits at one position are about the next token, and the last position has none.
following = torch.cat([ids[:, 1:], torch.tensor([[-100]])], 1)
surprise, doubt = -result.log_likelihood(following)[0, :-1], result.mutual_information[0, :-1]
tokens = [tokenizer.decode(token).strip() for token in ids[0, 1:]]

figure, axes = plt.subplots(2, figsize=(10, 4.6), layout="constrained", sharex=True)
titles = "surprise (nats)", "mutual information"
for axis, values, title in zip(axes, (surprise, doubt), titles, strict=True):
    axis.bar(range(len(tokens)), values)
    axis.set(ylabel=title)
axes[1].set_xticks(range(len(tokens)), tokens, rotation=60)
save(figure, args)
