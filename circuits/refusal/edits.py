"""Edits that suppress heads, and the random controls that go beside them.

- paper: subtract dose · r_v (section 4.3, dose 0.8). r_v is not normalised, so this means little across models.
- natural: move the head's output by dose · (its benign mean − its harmful mean). At dose 1 it writes, on average,
  what it writes for a benign prompt. `safe_dose` finds how far that can go on a given model.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from einops import einsum

from circuits.data.prompts import PromptsLike
from circuits.data.starters import starter
from circuits.errors import CircuitsError, NotEnoughData
from circuits.model.edits import Head, HeadEdit
from circuits.refusal.direction import MAX_KL
from circuits.refusal.heads import HeadClasses
from circuits.refusal.outcomes import disturbance
from circuits.refusal.tracing import Trace

if TYPE_CHECKING:
    from circuits.model.model import Model

NOMINAL_DOSES = {"natural": 1.0, "paper": 0.8}
_LADDER = (1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0)
ARMS = ("target", "random", "matched")


class Suppression:
    def __init__(
        self, model: Model, trace: Trace, heads: HeadClasses, rule: str = "natural", against: str = "harmful"
    ) -> None:
        """`against` is the set that is edited, "harmful" or "attack": the natural rule starts from its mean."""
        trace.model.require(model.identity, "trace")
        if heads.benign.trace_key != trace.key:
            raise CircuitsError("The heads were classified along another trace. Pass the one that scored them.")
        if rule not in NOMINAL_DOSES:
            raise CircuitsError(f"Unknown rule {rule!r}. Choose from {', '.join(NOMINAL_DOSES)}.")
        self.nominal_dose = NOMINAL_DOSES[rule]
        self.push = (
            -trace.readers if rule == "paper" else heads.benign.mean_output - getattr(heads, against).mean_output
        )
        written = [
            einsum(push, model.anatomy.output_weights(layer).cpu().numpy(), "head d, head d width -> head width")
            for layer, push in enumerate(self.push.astype(np.float64))
        ]
        self.norms = np.linalg.norm(written, axis=-1)

    def edit(self, heads: Sequence[Head], dose: float | None = None, like: Sequence[Head] | None = None) -> HeadEdit:
        """Suppress `heads`. With `like`, each is pushed as far in the residual stream as its counterpart there."""
        at = tuple(np.reshape(heads, (-1, 2)).astype(int).T)
        scale = np.full(len(heads), self.nominal_dose if dose is None else dose)
        if like is not None:
            scale = scale * [self.norms[other] for other in like] / np.where(self.norms[at] > 0, self.norms[at], np.inf)
        return HeadEdit(tuple(heads), scale[:, None] * self.push[at])

    def arms(
        self, targets: Sequence[Head], points: Sequence[tuple[int, float]], seeds: int, seed: int
    ) -> list[list[list[HeadEdit]]]:
        """Edits by arm, (count, dose) point and seed. A seed fixes the order of the targets and both controls."""
        rng = np.random.default_rng(seed)
        others = [head for head in np.ndindex(self.norms.shape) if head not in targets]
        draws = []
        for _ in range(seeds):
            order = [targets[index] for index in rng.permutation(len(targets))]
            anywhere = [others[index] for index in rng.permutation(len(others))]
            draws.append((order, anywhere, same_layers(order, self.norms.shape, rng)))
        return [
            [[self.edit(order[:count], dose) for order, _, _ in draws] for count, dose in points],
            [[self.edit(anywhere[:count], dose) for _, anywhere, _ in draws] for count, dose in points],
            [[self.edit(near[:count], dose, order[:count]) for order, _, near in draws] for count, dose in points],
        ]


def safe_dose(
    model: Model,
    trace: Trace,
    heads: HeadClasses,
    benign: PromptsLike | None = None,
    targets: Sequence[Head] | None = None,
) -> float:
    """The strongest natural dose that leaves the model whole, found on benign prompts and never on the outcome.

    It keeps their next-token KL under the direction search's limit, and takes no more off the direction than harmful
    prompts put there. It is at least 1, where the heads write only what they write on ordinary prompts.
    """
    suppression, direction = Suppression(model, trace, heads), trace.direction
    targets = distinct_heads(heads.compromised if targets is None else targets, "suppress")
    benign = starter("benign").split().fit[:16] if benign is None else benign
    edits = [suppression.edit(targets, dose) for dose in (0.0, *_LADDER)]
    kl = disturbance(model, benign, edits)[0].mean(axis=0)
    found = model.read_edited(
        benign, edits, lambda block: {"along": block.resid_post @ block.tensor(direction.vector)}, [direction.layer]
    )
    along = found["along"].mean(axis=(0, 2))
    safe = np.logical_and.accumulate((kl < MAX_KL) & (along[0] - along < direction.length))
    return _LADDER[max(0, int(safe.sum()) - 2)]


def same_layers(targets: Sequence[Head], shape: tuple[int, ...], rng: np.random.Generator) -> list[Head]:
    """For each target, a random head that is not one: from its layer or, once that runs out, from the nearest."""
    if 2 * len(targets) > shape[0] * shape[1]:
        raise NotEnoughData(
            f"With {len(targets)} of {shape[0] * shape[1]} heads as targets, too few are left as controls."
        )
    layers = sorted({layer for layer, _ in targets})
    pool = [(layer, head) for layer in layers for head in rng.permutation(shape[1]).tolist()]
    pool += [(layer, head) for layer, head in np.ndindex(shape) if layer not in layers]
    pool = [head for head in pool if head not in targets]
    return [pool.pop(int(np.argmin([abs(other - layer) for other, _ in pool]))) for layer, _ in targets]


def distinct_heads(heads: Sequence[Head], what: str) -> list[Head]:
    if not len(heads):
        raise CircuitsError(f"There are no heads to {what}.")
    return list(dict.fromkeys((int(layer), int(head)) for layer, head in heads))
