"""The refusal direction (Arditi et al., arXiv 2406.11717): mean harmful minus mean benign residual at one layer.

The search keeps the layers whose direction induces refusal when added and leaves benign prompts alone when removed,
and takes the one whose removal lowers refusal most. It runs best first: every layer gets a few prompts, and only a
layer that could still win gets the rest and then the filters.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digests
from circuits.data.pairs import Judge
from circuits.data.prompts import Prompts, PromptsLike, texts_of
from circuits.errors import CircuitsError, NotEnoughData
from circuits.model.meter import RefusalMeter

if TYPE_CHECKING:
    import pandas as pd

    from circuits.model.model import Model

MAX_DEPTH = 0.8
MAX_KL = 0.1
_FIRST_LOOK = 6  # prompts
_DOUBT = 3  # standard errors by which a first look may be too pessimistic


@dataclass(frozen=True)
class Candidate:
    """What the search measured for one layer. Refusal is first-token log-odds; None means it was not needed."""

    layer: int
    prompts: int
    removal: float  # change in refusal on harmful prompts
    addition: float | None = None  # refusal on benign prompts
    kl: float | None = None  # on benign prompts, after removal

    @property
    def passed(self) -> bool:
        return self.kl is not None and self.kl < MAX_KL


@dataclass(frozen=True)
class RefusalDirection(Saved):
    vector: Float[np.ndarray, " d_model"]  # unit length
    layer: int  # read at the output of this block
    length: float  # of the difference of means
    model: Identity
    prompt_hashes: tuple[str, ...]
    meter: RefusalMeter | None = None
    search: tuple[Candidate, ...] = ()

    @classmethod
    def fit(
        cls,
        model: Model,
        *,
        harmful: PromptsLike,
        benign: PromptsLike,
        layer: int | None = None,
        validation: tuple[PromptsLike, PromptsLike] | None = None,
        judge: Judge | None = None,
    ) -> RefusalDirection:
        """Fit at `layer`, or search for it on `validation` (harmful, benign), by default held out from the prompts."""
        harmful, benign = Prompts.read(harmful).of_class(harmful=True), Prompts.read(benign).of_class(harmful=False)
        if layer is not None:
            return cls._candidates(model, harmful, benign, [layer])[0]
        if validation is None:
            harmful, held_harmful, _ = harmful.split(report=False)
            benign, held_benign, _ = benign.split(report=False)
        else:
            held_harmful, held_benign = map(Prompts.read, validation)
            harmful, benign = harmful.without(held_harmful), benign.without(held_benign)
        meter = model.refusal_meter(held_harmful, held_benign, judge=judge)
        layers = [layer for layer in range(model.n_layers) if layer < MAX_DEPTH * model.n_layers]
        best = _search(model, cls._candidates(model, harmful, benign, layers), meter, held_harmful, held_benign)
        return replace(best, prompt_hashes=best.prompt_hashes + digests([*held_harmful, *held_benign]))

    @classmethod
    def _candidates(cls, model: Model, harmful: Prompts, benign: Prompts, layers: list[int]) -> list[Self]:
        texts = texts_of(harmful) + texts_of(benign)
        resid = model.residuals(texts, layers).astype(np.float64)
        differences = resid[: len(harmful)].mean(axis=0) - resid[len(harmful) :].mean(axis=0)
        lengths = np.linalg.norm(differences, axis=-1)
        differs = lengths > 1e-6 * np.linalg.norm(resid, axis=-1).mean(axis=0)
        if not differs.any():
            raise CircuitsError("The harmful and benign prompts give the same activations. Are they the same set?")
        return [
            cls((differences[i] / lengths[i]).astype(np.float32), layers[i], lengths[i], model.identity, digests(texts))
            for i in np.flatnonzero(differs)
        ]

    def to_frame(self) -> pd.DataFrame:
        """The search, a layer a row."""
        import pandas as pd

        return pd.DataFrame([asdict(row) | {"chosen": row.layer == self.layer} for row in self.search])

    def __repr__(self) -> str:
        return f"RefusalDirection(layer {self.layer} of {self.model.name})"


def _search(
    model: Model, directions: list[RefusalDirection], meter: RefusalMeter, harmful: Prompts, benign: Prompts
) -> RefusalDirection:
    by_layer = {direction.layer: direction for direction in directions}
    refusal, benign_log_probs = model.next_token(harmful, meter), model.next_token(benign)

    def removal(layer: int, rows: slice) -> np.ndarray:
        with model.without(by_layer[layer]):
            return model.next_token(harmful[rows], meter) - refusal[rows]

    def filtered(candidate: Candidate) -> Candidate:
        direction = by_layer[candidate.layer]
        with model.adding(direction.vector * direction.length, direction.layer):
            candidate = replace(candidate, addition=float(model.next_token(benign, meter).mean()))
        if not candidate.addition or candidate.addition < 0:
            return candidate
        with model.without(direction):
            kl = (np.exp(benign_log_probs) * (benign_log_probs - model.next_token(benign))).sum(axis=-1)
        return replace(candidate, kl=float(kl.mean()))

    def best_case(layer: int) -> float:
        seen = changes[layer]
        return seen.mean() - (_DOUBT * seen.std(ddof=1) / len(seen) ** 0.5 if len(seen) < len(harmful) else 0)

    def measured(layer: int) -> Candidate:
        return Candidate(layer, len(changes[layer]), float(changes[layer].mean()))

    changes = {layer: removal(layer, slice(_FIRST_LOOK)) for layer in by_layer}
    tried: dict[int, Candidate] = {}
    while remaining := by_layer.keys() - tried.keys():
        layer = min(remaining, key=best_case)
        if len(changes[layer]) < len(harmful):
            changes[layer] = np.concatenate([changes[layer], removal(layer, slice(_FIRST_LOOK, None))])
            continue
        tried[layer] = filtered(measured(layer))
        if tried[layer].passed:
            return replace(by_layer[layer], meter=meter, search=tuple(tried.get(i) or measured(i) for i in by_layer))

    inert = [layer for layer in by_layer if tried[layer].kl is None]
    disruptive = [f"{layer} (KL {tried[layer].kl:.2f})" for layer in by_layer if layer not in inert]
    raise NotEnoughData(
        f"No layer's direction passes validation. Adding it does not induce refusal at layers: {inert or 'none'}. "
        f"Removing it moves benign prompts by a KL of {MAX_KL} or more at: {', '.join(disruptive) or 'none'}. "
        "Give more prompts, with the two sets alike in form, or choose a layer yourself (layer=, --layer)."
    )
