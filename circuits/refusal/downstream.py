"""Do the safety-aligned heads sustain the refusal signal in later layers under attack (Figure 6)?

Activation is a head's direct write to the refusal direction (Eq. 11). Only layers after the direction's are read,
so an edited head is never counted as its own effect.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digests
from circuits.data.pairs import AttackPairs
from circuits.errors import NotEnoughData
from circuits.refusal.edits import ARMS, Suppression, distinct_heads
from circuits.refusal.heads import HeadClasses
from circuits.refusal.outcomes import Grid
from circuits.refusal.scores import component_reader
from circuits.refusal.tracing import Trace
from circuits.stats import Estimate, mean_estimate

if TYPE_CHECKING:
    import pandas as pd

    from circuits.model.model import Model


@dataclass(frozen=True)
class Downstream(Saved):
    """Conditions are "harmful", "attack", and the attack with the "target", "random" or "matched" heads suppressed."""

    rule: str
    dose: float
    first_layer: int
    maps: dict[str, Float[np.ndarray, "layer head"]]  # mean activation
    strength: dict[str, Float[np.ndarray, "seed pair"]]  # mean absolute activation over heads
    model: Identity
    request_hashes: tuple[str, ...]

    def drop(self, condition: str = "target", against: str = "attack") -> Estimate:
        """How far the strength lies below another condition's, as a share of the unedited attack's."""
        gap = self.strength[against] - self.strength[condition]
        return mean_estimate(gap / self.strength["attack"].mean(), self.request_hashes)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        drops = {name: self.drop(name) for name in self.strength}
        return pd.DataFrame(
            {"condition": name, "mean_absolute": float(self.strength[name].mean())}
            | {"drop": drop.value, "low": drop.low, "high": drop.high}
            for name, drop in drops.items()
        )

    def __repr__(self) -> str:
        return f"Downstream({self.rule} dose {self.dose:g}: drop {self.drop():.1%}, matched {self.drop('matched'):.1%})"


def downstream_effect(
    model: Model,
    trace: Trace,
    heads: HeadClasses,
    pairs: AttackPairs,
    *,
    rule: str = "natural",
    dose: float | None = None,
    seeds: int = 10,
    seed: int = 0,
) -> Downstream:
    """Suppress the safety-aligned heads on the attacks, beside both random controls."""
    suppression = Suppression(model, trace, heads, rule, against="attack")
    targets = distinct_heads(heads.safety_aligned, "suppress")
    if not (layers := range(trace.layer + 1, model.n_layers)):
        raise NotEnoughData("The direction is read at the last layer, so there are no later layers to measure.")
    dose = suppression.nominal_dose if dose is None else dose
    grid = Grid(suppression.arms(targets, [(len(targets), dose)], seeds, seed))
    reader = component_reader(model, trace.direction)
    edited = model.read_edited(pairs.attacks, grid.edits, reader, layers)["heads"].swapaxes(0, 1)
    activations = {  # each [seed, pair, layer, head]
        "harmful": model.read(pairs.requests, reader, layers)["heads"][None],
        "attack": edited[:1],
        **{arm: edited[index[0]] for arm, index in zip(ARMS, grid.index, strict=True)},
    }
    maps = {name: values.mean(axis=(0, 1)) for name, values in activations.items()}
    strength = {name: np.abs(values).mean(axis=(2, 3)) for name, values in activations.items()}
    return Downstream(rule, dose, layers[0], maps, strength, model.identity, digests(pairs.requests))
