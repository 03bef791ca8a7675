"""Patching one head at a time, a one-pass gradient estimate of that map, and which trace predicts it.

The real map costs a token for each pair and head. The estimate, (donor − receiver) · ∇refusal, costs one backward
pass of one token for each pair.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from einops import einsum
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digests
from circuits.data.pairs import AttackPairs
from circuits.errors import CircuitsError
from circuits.model.edits import HeadEdit
from circuits.model.meter import RefusalMeter
from circuits.refusal.direction import RefusalDirection
from circuits.refusal.outcomes import require_meter
from circuits.refusal.patching import donated, replacing
from circuits.refusal.scores import long_frame
from circuits.refusal.tracing import Trace
from circuits.stats import pearson, spearman

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from circuits.model.anatomy import Block
    from circuits.model.model import Model

PerHead = Float[np.ndarray, "layer head"]


@dataclass(frozen=True)
class PatchMap(Saved):
    """The mean effect of patching each head alone. The real effects are None if only the estimate was asked for."""

    into: str
    source: str
    refusal: PerHead | None  # change in first-token refusal log-odds
    projection: PerHead | None  # change along the direction at its layer
    estimate: PerHead  # of `refusal`, by gradient
    predicted: dict[str, PerHead]  # of `projection`, by each trace
    model: Identity
    request_hashes: tuple[str, ...]

    def faithfulness(self) -> pd.DataFrame:
        """Correlations over heads between each prediction and the real effects."""
        import pandas as pd

        if self.refusal is None or self.projection is None:
            raise CircuitsError("This map holds only the estimate. Compute it with exact=True.")
        effects = {"projection": self.projection, "refusal": self.refusal}
        rows = {
            name: {
                f"{kind.__name__}_{on}": kind(guess, real)
                for on, real in effects.items()
                for kind in (pearson, spearman)
            }
            for name, guess in (self.predicted | {"one-pass estimate": self.estimate}).items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("prediction")

    def to_frame(self) -> pd.DataFrame:
        maps = {"refusal": self.refusal, "projection": self.projection, "estimate": self.estimate, **self.predicted}
        return long_frame(("layer", "head"), **{name: grid for name, grid in maps.items() if grid is not None})

    def __repr__(self) -> str:
        agreement = (
            "estimate only" if self.refusal is None else f"estimate r = {pearson(self.estimate, self.refusal):.2f}"
        )
        return f"PatchMap({self.estimate.size} heads into the {self.into}, {agreement})"


def patch_map(
    model: Model,
    direction: RefusalDirection,
    pairs: AttackPairs,
    *,
    into: str = "attack",
    source: str = "paired",
    traces: Sequence[Trace] = (),
    exact: bool = True,
    meter: RefusalMeter | None = None,
) -> PatchMap:
    """Patch each head up to the direction's layer. Each of `traces` adds its own prediction, for `faithfulness`."""
    direction.model.require(model.identity, "direction")
    if any(not np.array_equal(trace.direction.vector, direction.vector) for trace in traces):
        raise CircuitsError("Every trace must come from the direction that is given.")
    reading, depth = require_meter(meter or direction.meter), direction.layer + 1
    receivers, values = donated(model, pairs, into, source, depth)
    own = model.read(receivers, lambda block: {"z": block.z, "scale": block.scale}, range(depth))
    change = values - own["z"]
    gradient = model.head_gradients(receivers, reading)[:, :depth]
    estimate = einsum(change, gradient, "pair layer head d, pair layer head d -> layer head") / len(pairs)
    scaled = (change / own["scale"][..., None]).mean(axis=0)
    predicted = {t.method: einsum(scaled, t.readers, "layer head d, layer head d -> layer head") for t in traces}

    def effects(block: Block) -> dict[str, Tensor]:
        found = {"projection": block.resid_post @ block.tensor(direction.vector)}
        last = block.layer == model.n_layers - 1
        return found | ({"refusal": reading(model.log_probs(block.resid_post))} if last else {})

    refusal = projection = None
    if exact:
        edits = [HeadEdit(), *(replacing([head], values) for head in np.ndindex(depth, model.n_heads))]
        found = model.read_edited(receivers, edits, effects, sorted({direction.layer, model.n_layers - 1}))
        refusal, projection = (
            (seen[:, 1:] - seen[:, :1]).mean(axis=0).reshape(depth, -1)
            for seen in (found["refusal"][..., -1], found["projection"][..., 0])
        )
    return PatchMap(into, source, refusal, projection, estimate, predicted, model.identity, digests(pairs.requests))
