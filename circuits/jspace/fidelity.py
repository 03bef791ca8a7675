"""How close a lens is to the exact mean Jacobian, from a sample of exact rows.

With r(p, v) = vᵀJ(p) for held-out text p and random direction v, ⟨lens, J⟩ is the mean of ⟨vᵀ·lens, r(p, v)⟩, and ‖J‖²
is the mean of ⟨r(p, v), r(q, v)⟩ over texts p ≠ q. Leaving out p = q removes the sample's own variance, which would
otherwise make every lens look worse than it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from circuits.artifacts import Identity, Saved
from circuits.errors import CircuitsError
from circuits.stats import Estimate

if TYPE_CHECKING:
    import pandas as pd
    from transformer_lens.tools.analysis import JacobianLens


@dataclass(frozen=True)
class Fidelity:
    """By layer. An estimate may pass 1 by its sampling error."""

    cosine: tuple[float, ...]
    standard_error: tuple[float, ...]
    logit_lens: tuple[float, ...]  # the cosine of the identity
    layers: tuple[int, ...]
    texts: int
    directions: int

    @property
    def estimates(self) -> list[Estimate]:
        return [Estimate(c, c - 1.96 * e, c + 1.96 * e) for c, e in zip(self.cosine, self.standard_error, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        columns = {"cosine": self.cosine, "standard_error": self.standard_error, "logit_lens": self.logit_lens}
        return pd.DataFrame(columns, index=pd.Index(self.layers, name="layer"))

    def __repr__(self) -> str:
        return f"Fidelity(cosine {np.mean(self.cosine):.3f} on average, {min(self.cosine):.3f} at worst)"


@dataclass(frozen=True)
class JacobianSample(Saved):
    """Exact rows, against which any number of lenses can be measured."""

    rows: Float[np.ndarray, "text direction layer d_model"]
    directions: Float[np.ndarray, "direction d_model"]
    text_hashes: tuple[str, ...]
    model: Identity

    def fidelity(self, lens: JacobianLens) -> Fidelity:
        layers = lens.source_layers
        if lens.d_model != self.rows.shape[-1] or not set(layers) <= set(range(self.rows.shape[2])):
            raise CircuitsError(f"{lens!r} does not have the width or the layers of {self.model.name}.")
        if set(self.text_hashes) & set(lens.metadata.get("circuits", {}).get("text_hashes", ())):
            raise CircuitsError("The lens was fitted on some of these texts. Measure it on others.")
        predicted = np.stack([self.directions @ lens.jacobians[layer].numpy() for layer in layers], axis=1)
        cosine, error = _cosine(self.rows[:, :, layers], predicted)
        logit_lens, _ = _cosine(self.rows[:, :, layers], np.broadcast_to(self.directions[:, None], predicted.shape))
        return Fidelity(tuple(cosine), tuple(error), tuple(logit_lens), tuple(layers), *self.rows.shape[:2])

    def exact_fit(self, texts: int) -> Float[np.ndarray, " layer"]:
        """The cosine to expect of the exact method on that many texts, from how much these differ."""
        noise = self.rows.var(axis=0, ddof=1).sum(axis=(0, 2))
        signal = (self.rows.mean(axis=0) ** 2).sum(axis=(0, 2)) - noise / len(self.rows)
        return np.sqrt(signal / (signal + noise / texts))

    def __repr__(self) -> str:
        return f"JacobianSample({len(self.rows)} texts × {len(self.directions)} directions, {self.model.name})"


@dataclass(frozen=True)
class LensRecord:
    """What a result keeps of the lens that made it."""

    method: str
    checksum: str
    texts: int
    seconds: float | None  # to fit, measurement included
    fidelity: Fidelity


def _cosine(exact: np.ndarray, predicted: np.ndarray) -> tuple[list[float], list[float]]:
    """The cosine by layer, and its jackknife standard error over texts and over directions."""
    exact, predicted = exact.astype(np.float64), predicted.astype(np.float64)
    inner, own = np.einsum("pvld,vld->pvl", exact, predicted), (predicted**2).sum(axis=-1)
    pairs = np.einsum("pvld,qvld->pqvl", exact, exact) * (1 - np.eye(len(exact)))[..., None, None]

    def on(texts: np.ndarray, directions: np.ndarray) -> np.ndarray:
        norm = pairs[np.ix_(texts, texts, directions)].sum(axis=(0, 1, 2)) / (len(texts) * (len(texts) - 1))
        with np.errstate(invalid="ignore", divide="ignore"):
            return inner[np.ix_(texts, directions)].mean(axis=0).sum(axis=0) / np.sqrt(norm * own[directions].sum(0))

    texts, directions = map(np.arange, inner.shape[:2])
    without_one = (
        [on(np.delete(texts, text), directions) for text in texts],
        [on(texts, np.delete(directions, direction)) for direction in directions],
    )
    variance = sum((len(x) - 1) * np.var(x, axis=0) for x in without_one)
    return on(texts, directions).tolist(), np.sqrt(variance).tolist()
