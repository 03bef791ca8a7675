"""Fidelity against time for the chain and the exact fit, measured on a larger sample of texts that no lens has seen."""

import argparse
import hashlib
import random
import time
from pathlib import Path

import numpy as np
import torch
from transformer_lens.tools.analysis import JacobianLens

import circuits as cx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("texts", help="paragraphs of 128 tokens or more, such as WikiText's")
parser.add_argument("out", type=Path, help="keeps the sample and the lenses; a rerun reuses them")
parser.add_argument("--skip", type=int, default=0, help="leave out this many first paragraphs")
parser.add_argument("--sample", type=int, nargs=2, default=(32, 6), metavar=("TEXTS", "DIRECTIONS"))
parser.add_argument("--modes", type=int, nargs="*", default=[], help="fit the chain on 36 texts with each")
parser.add_argument("--exact", type=int, nargs="*", default=[], help="fit exactly on each number of texts")
parser.add_argument("--lens", type=Path, nargs="*", default=[], help="measure these too")
options = parser.parse_args()

model = cx.load(options.model)
texts = list(cx.Prompts.read(options.texts))[options.skip :]
random.Random(0).shuffle(texts)
fit, held_out, unseen = texts[:36], texts[36:44], texts[44 : 44 + options.sample[0]]


def draw_sample() -> cx.JacobianSample:
    start = time.perf_counter()
    found = cx.sample_jacobian(model, unseen, directions=options.sample[1], seed=1)
    print(f"{found}: {time.perf_counter() - start:.0f} s")
    return found


def show(name: str, lens: JacobianLens) -> None:
    record, found = cx.lens_record(lens), sample.fidelity(lens)
    worst = found.estimates[np.argmin(found.cosine)]
    print(f"{name}: {record.seconds:.0f} s, mean {np.mean(found.cosine):.3f}, worst {worst}; own {record.fidelity}")
    print("   ", np.round(found.cosine, 3).tolist(), flush=True)


def fitted(name: str, texts: list[str], **settings: object) -> JacobianLens:
    if not (path := options.out / f"{name}.pt").exists():
        cx.save_lens(cx.fit_lens(model, texts, held_out=held_out, folder=options.out, **settings), path)
    return cx.load_lens(path, model)


sample = cx.JacobianSample.resume(options.out, "sample", (model.identity, unseen, options.sample), draw_sample)
identity = {layer: torch.eye(model.anatomy.d_model) for layer in range(model.n_layers - 1)}
print("Logit lens:", sample.fidelity(JacobianLens(identity, n_prompts=1, d_model=model.anatomy.d_model)))
for count in (1, 10, 30, 100):
    cosine = sample.exact_fit(count)
    print(f"Expected of the exact fit on {count} texts: mean {cosine.mean():.3f}, worst {cosine.min():.3f}")
for path in options.lens:
    show(str(path), cx.load_lens(path, model))
if options.lens:
    prose = cx.starter("prose").split().validation
    on_prose = cx.JacobianSample.resume(
        options.out, "prose", model.identity, lambda: cx.sample_jacobian(model, prose, directions=8, seed=1)
    )
    shared = min(len(sample.directions), len(on_prose.directions))  # one seed, so the first ones are the same
    a, b = (part.rows[:, :shared] for part in (sample, on_prose))
    norms = [((x.mean(axis=0) ** 2) - x.var(axis=0, ddof=1) / len(x)).sum(axis=(0, 2)) for x in (a, b)]
    between = (a.mean(axis=0) * b.mean(axis=0)).sum(axis=(0, 2)) / np.sqrt(norms[0] * norms[1])
    print(f"The two corpora's exact means with each other: mean {between.mean():.3f}, worst {between.min():.3f}")
    for path in options.lens:
        found = on_prose.fidelity(cx.load_lens(path, model))
        print(f"{path}, on {on_prose}: {found}, worst {found.estimates[np.argmin(found.cosine)]}")
for modes in options.modes:
    show(f"Chain, {modes} modes", fitted(f"chain-{modes}", fit, modes=modes))
for count in options.exact:
    few = sorted(fit, key=lambda text: hashlib.sha256(text.encode()).hexdigest())[:count]  # so that each fit resumes
    show(f"Exact, {count} texts", fitted(f"exact-{count}", few, method="exact"))
