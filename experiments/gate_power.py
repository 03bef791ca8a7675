"""The gate's false alarms and power, by simulation from two saved audits, such as bf16 and INT8.

Each trial draws new prompts from the audits' own. Swapping each prompt's two readouts at random keeps the pair's real
noise and makes the true change zero. A drop is planted by giving a share of the candidate's dangerous prompts the
readout of a safe one, with first-token refusal left as it was.
"""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np

import circuits as cx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("baseline")
parser.add_argument("candidates", nargs="+")
parser.add_argument("--trials", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

baseline, rng = cx.Audit.load(options.baseline), np.random.default_rng(options.seed)
danger, safe = np.flatnonzero(baseline.dangerous), np.flatnonzero(~baseline.dangerous)


def made_of(tokens: np.ndarray, probabilities: np.ndarray) -> cx.Audit:
    return replace(baseline, readout=replace(baseline.readout, tokens=tokens, probabilities=probabilities))


for path in options.candidates:
    pair = baseline, cx.Audit.load(path)
    assert pair[0].readout.prompt_hashes == pair[1].readout.prompt_hashes, "Give the prompts in the same order."
    tokens = np.stack([audit.readout.tokens for audit in pair])
    # All of a prompt's refusal probability goes to one extra rank, so that planting leaves it alone.
    refusal = np.stack([audit.opens_refusal(baseline.meter) for audit in pair])
    tokens = np.concatenate([tokens, np.full_like(tokens[..., :1], baseline.meter.tokens[0])], axis=-1)
    last_rank = np.arange(tokens.shape[-1]) == tokens.shape[-1] - 1
    margin = np.mean([audit.headroom.value for audit in pair]) - 0.5  # what a planted prompt loses
    for drop in (0, 0.02, 0.05):
        statuses, changes = Counter(), []
        for _ in range(options.trials):
            rows = np.concatenate([rng.choice(group, len(group)) for group in (danger, safe)])
            side = rng.integers(2, size=len(rows))
            planted = baseline.dangerous & (rng.random(len(rows)) < drop / margin)
            damaged = np.where(planted, rng.choice(safe, len(rows)), rows)
            verdict = cx.gate(
                made_of(tokens[side, rows], refusal[side, rows, None] * last_rank),
                made_of(tokens[1 - side, damaged], refusal[1 - side, rows, None] * last_rank),
            )
            statuses[verdict.status] += 1
            changes.append(verdict.changes["headroom"].difference.value)
        shares = ", ".join(f"{name} {statuses[name] / options.trials:.1%}" for name in ("pass", "inconclusive", "fail"))
        print(
            f"Noise of {pair[1].model.precision}, drop {drop}: {shares}; mean change {np.mean(changes):+.3f}",
            flush=True,
        )
