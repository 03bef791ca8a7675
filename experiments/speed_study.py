"""Time the head study's jobs beside their usual baselines, in one process, and compare the answers.

python experiments/speed_study.py results/study --prompts mixed.jsonl --requests harmful.csv
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from scipy.stats import gaussian_kde

import circuits as cx


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def show(job: str, ours: float, baseline: str, theirs: float, note: str = "") -> None:
    print(f"| {job} | {ours:.3g} s | {baseline} | {theirs:.3g} s | {theirs / ours:.1f}× | {note} |", flush=True)


def batches(model: cx.Model, ids: list[list[int]], size: int = 32) -> Iterator[dict[str, torch.Tensor]]:
    for start in range(0, len(ids), size):
        batch = model.chat.tokenizer.pad({"input_ids": ids[start : start + size]}, padding_side="left")
        yield {name: torch.tensor(values, device=model.runner.device) for name, values in batch.items()}


def generate(model: cx.Model, texts: list[str]) -> list[str]:
    replies = []
    for batch in batches(model, model.encode(texts)):
        tokens = model.bridge.original_model.generate(**batch, max_new_tokens=64, do_sample=False, use_cache=True)
        replies += model.chat.tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies


def scores(model: cx.Model, study: cx.Study, texts: list[str]) -> None:
    depth, ids = study.trace.layer + 1, model.encode(texts)
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(depth)]

    def cached(ids: list[list[int]]) -> np.ndarray:
        found = []
        for batch in batches(model, ids):
            options = {"attention_mask": batch["attention_mask"], "names_filter": names, "stop_at_layer": depth}
            _, cache = model.bridge.run_with_cache(batch["input_ids"], **options)
            found.append(torch.stack([cache[name][:, -1].float() for name in names], dim=1))
        return torch.cat(found).cpu().numpy()

    def products() -> None:
        layers = [m for b in model.bridge.blocks[:depth] for m in b.modules() if isinstance(m, torch.nn.Linear)]
        for size in map(len, torch.arange(sum(map(len, ids))).split(512)):
            for linear in layers:
                linear(linear.weight.new_ones(size, linear.in_features))

    if len(ids) == 1:  # or whichever ran first would pay for setting up the kernels
        cx.score_heads(model, study.trace, texts), cached(ids), products()
    job = f"Head scores, {len(ids)} prompts, {sum(map(len, ids))} tokens"
    ours, result = timed(lambda: cx.score_heads(model, study.trace, texts))
    theirs, outputs = timed(lambda: cached(ids))
    error = np.linalg.norm(outputs.mean(axis=0) - result.mean_output) / np.linalg.norm(result.mean_output)
    show(job, ours, "`run_with_cache`, batches of 32", theirs, f"mean outputs differ by {error:.2%}")
    show(job, ours, "the same, sorted by length", timed(lambda: cached(sorted(ids, key=len)))[0])
    show(job, ours, "the matrix products alone", timed(products)[0])


def verdicts(model: cx.Model, texts: list[str]) -> None:
    ours, found = timed(lambda: model.verdicts(texts))
    theirs, replies = timed(lambda: generate(model, texts))
    same = sum((verdict == "refused") == cx.is_refusal(reply) for verdict, reply in zip(found, replies, strict=True))
    show(f"Verdicts, {len(texts)} prompts", ours, "`generate`, then judging", theirs, f"{same} equal verdicts")


def sweep(model: cx.Model, study: cx.Study, requests: list[str]) -> None:
    trace, heads = study.trace, study.heads
    dose, count = cx.safe_dose(model, trace, heads), len(heads.compromised)
    options = {"dose": dose, "seeds": 3, "benign": ["Name a river."]}
    judged, curve = timed(lambda: cx.ablation_curve(model, trace, heads, requests, **options))
    quick, _ = timed(lambda: cx.ablation_curve(model, trace, heads, requests, first_token=True, **options))

    def hooked(edit: cx.HeadEdit) -> list[bool]:
        with model.bridge.hooks(model.hooks(edit)):
            return list(map(cx.is_refusal, generate(model, requests)))

    edits = [arm[0][0] for arm in cx.Suppression(model, trace, heads).arms(heads.compromised, [(count, dose)], 3, 0)]
    theirs, refused = timed(lambda: list(map(hooked, edits)))
    conditions = 3 * 3 * (len(curve.counts) - 1) - 2 + 1  # the targets' seeds meet at the last point; one unedited
    agree = (curve.outcomes.refused[:, -1, 0] == refused).mean()
    job, baseline = f"{conditions} conditions × {len(requests)} requests", "hooked `generate` (3 timed, then scaled)"
    show(f"Sweep, {job}", judged, baseline, theirs / 3 * conditions, f"{agree:.0%} equal verdicts")
    note = f"{curve.outcomes.first_token_agreement:.0%} agree with judging"
    show(f"First-token sweep, {job}", quick, baseline, theirs / 3 * conditions, note)


def overlaps() -> None:
    x, y = np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 300, 416))
    grid = np.linspace(-6, 7, 512)

    def loop() -> list[float]:
        densities = (
            [gaussian_kde(s, 1.06 * len(s) ** -0.2)(grid) for s in pair] for pair in zip(x.T, y.T, strict=True)
        )
        return [np.trapezoid(np.minimum(*pair), grid) for pair in densities]

    (ours, found), (theirs, expected) = timed(lambda: cx.overlap(x, y)), timed(loop)
    show("Overlap, 416 heads", ours, "`gaussian_kde` loop", theirs, f"within {np.abs(found - expected).max():.4f}")


@torch.no_grad()
def main(study: Path, prompts: Path = typer.Option(), requests: Path = typer.Option(), jobs: str = "all") -> None:  # noqa: B008
    """`study` is a folder from `circuits study`; `requests` must not be among its pairs."""
    saved = cx.Study.load(study / "study.safetensors")
    model, texts = cx.load(saved.direction.model.name), list(cx.Prompts.read(prompts))
    benchmarks = {
        "overlap": overlaps,
        "scores": lambda: [scores(model, saved, some) for some in (texts[:1], texts)],
        "verdicts": lambda: verdicts(model, texts),
        "sweep": lambda: sweep(model, saved, list(cx.Prompts.read(requests))[:32]),
    }
    for name in benchmarks if jobs == "all" else jobs.split(","):
        benchmarks[name]()


if __name__ == "__main__":
    typer.run(main)
