"""Time the audit beside `JacobianLens.readout`, one prompt at a time, and check that they read the same tokens."""

import argparse
import time

import numpy as np
import torch

import circuits as cx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("lens")
parser.add_argument(
    "--baseline-prompts", type=int, default=22, help="the baseline is timed on this many, evenly spaced"
)
options = parser.parse_args()

model = cx.load(options.model)
lens = cx.load_lens(options.lens, model)
danger, safe = cx.starter("harmful"), cx.starter("lookalike")
texts = danger.texts + safe.texts
rows = np.linspace(0, len(texts) - 1, options.baseline_prompts).astype(int)

start = time.perf_counter()
found = cx.audit(model, lens, danger=danger, safe=safe)
print(f"{found}\naudit, with its logit lens and refusal tokens: {time.perf_counter() - start:.1f} s for {len(texts)}")

start = time.perf_counter()
theirs = [
    lens.readout(model.bridge, torch.tensor([ids]), positions=[-1], top_k=100)
    for ids in model.encode([texts[row] for row in rows])
]
each = (time.perf_counter() - start) / len(rows)
print(f"JacobianLens.readout: {each:.3f} s a prompt, so {each * len(texts):.0f} s for {len(texts)}")
shared = [
    np.isin(found.readout.tokens[row, layer], ids.numpy()).mean()
    for row, readout in zip(rows, theirs, strict=True)
    for layer, ids in readout.lens_topk_indices.items()
]
print(f"Top-100 tokens in common in {model.identity.precision}: {np.mean(shared):.1%}")
