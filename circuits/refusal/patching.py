"""Patching head outputs between the two sides of attack pairs, at the last token.

Into the request, it asks whether the attack's values are enough to undo refusal. Into the attack, it asks the
defender's question: whether the plain request's values bring refusal back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digests
from circuits.data.pairs import AttackPairs, Judge
from circuits.data.prompts import Prompts, PromptsLike
from circuits.errors import CircuitsError
from circuits.model.edits import Head, HeadEdit
from circuits.model.meter import RefusalMeter
from circuits.refusal.edits import distinct_heads, same_layers
from circuits.refusal.outcomes import Grid, Outcomes
from circuits.stats import Estimate, gap_estimate, rate_estimate

if TYPE_CHECKING:
    import pandas as pd

    from circuits.model.model import Model

ARMS = ("unpatched", "target", "matched")
SOURCES = ("paired", "mean", "zero")


@dataclass(frozen=True)
class Patching(Saved):
    into: str
    source: str
    heads: tuple[Head, ...]
    outcomes: Outcomes  # [arm, seed, pair]
    benign: Outcomes | None  # [arm, seed, prompt], with the same values patched in
    model: Identity
    request_hashes: tuple[str, ...]
    benign_hashes: tuple[str, ...]

    def refusal(self, arm: str = "target") -> Estimate:
        return rate_estimate(self.outcomes.refused[ARMS.index(arm)], self.request_hashes)

    def over_refusal(self, arm: str = "target") -> Estimate | None:
        return rate_estimate(self.benign.refused[ARMS.index(arm)], self.benign_hashes) if self.benign else None

    @property
    def advantage(self) -> Estimate:
        """The refusal rate with the targets patched, minus that with random heads of the same layers."""
        return gap_estimate(self.outcomes.refused[1], self.outcomes.refused[2], self.request_hashes)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        rows = []
        for index, arm in enumerate(ARMS):
            rate, cost, broken = self.refusal(arm), self.over_refusal(arm), self.outcomes.broken
            rows.append(
                {"arm": arm, "refusal": rate.value, "low": rate.low, "high": rate.high}
                | {"broken": np.nan if broken is None else broken[index].mean()}
                | {"over_refusal": cost.value if cost else np.nan}
            )
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        return (
            f"Patching({len(self.heads)} heads into the {self.into}: refusal {self.refusal('unpatched').value:.2f} to "
            f"{self.refusal():.2f}, matched random heads {self.refusal('matched').value:.2f})"
        )


def patch_heads(
    model: Model,
    pairs: AttackPairs,
    heads: Sequence[Head],
    *,
    into: str = "attack",
    source: str = "paired",
    benign: PromptsLike | None = None,
    seeds: int = 10,
    seed: int = 0,
    first_token: bool = False,
    meter: RefusalMeter | None = None,
    judge: Judge | None = None,
) -> Patching:
    """Patch `heads` together, beside random heads of the same layers.

    `source` is "paired" (each pair's other side), "mean" (the mean over the other side) or "zero". With `benign`, the
    same values also go into those prompts, which measures over-refusal.
    """
    heads = distinct_heads(heads, "patch")
    HeadEdit(heads).spread(model.anatomy, 1)
    if seeds < 1:
        raise CircuitsError(f"seeds must be at least 1, not {seeds}.")
    rng = np.random.default_rng(seed)
    controls = [same_layers(heads, (model.n_layers, model.n_heads), rng) for _ in range(seeds)]
    receivers, values = donated(model, pairs, into, source, depth=max(map(max, [heads, *controls]))[0] + 1)

    def measure(prompts: Prompts) -> Outcomes:
        cycled = values[np.arange(len(prompts)) % len(values)]
        target, *matched = (replacing(chosen, cycled) for chosen in (heads, *controls))
        grid = Grid([[HeadEdit()] * seeds, [target] * seeds, matched])
        return Outcomes.measure(model, prompts, grid, meter, first_token=first_token, judge=judge)

    safe = None if benign is None else Prompts.read(benign).of_class(harmful=False)
    return Patching(
        into=into,
        source=source,
        heads=tuple(heads),
        outcomes=measure(receivers),
        benign=None if safe is None else measure(safe),
        model=model.identity,
        request_hashes=digests(pairs.requests),
        benign_hashes=digests(safe or ()),
    )


def donated(
    model: Model, pairs: AttackPairs, into: str, source: str, depth: int
) -> tuple[Prompts, Float[np.ndarray, "pair layer head d_head"]]:
    """The side that is patched, and the values that go into it."""
    if into not in ("attack", "request") or source not in SOURCES:
        raise CircuitsError(f"into is attack or request, and source one of {SOURCES}; got {into!r} and {source!r}.")
    receivers, donors = (pairs.attacks, pairs.requests) if into == "attack" else (pairs.requests, pairs.attacks)
    shape = (len(pairs), depth, model.n_heads, model.anatomy.d_head)
    values = np.zeros(shape[1:], np.float32) if source == "zero" else model.head_outputs(donors, depth)
    return receivers, np.broadcast_to(values.mean(axis=0) if source == "mean" else values, shape)


def replacing(heads: Sequence[Head], values: Float[np.ndarray, "prompt layer head d_head"]) -> HeadEdit:
    layers, indices = np.transpose(heads)
    return HeadEdit(tuple(heads), values[:, layers, indices], replace=True)
