"""Back-tracing: what the refusal direction at layer L looks like to each head in layers 0 to L.

Every method gives one residual direction r⁽ˡ⁾ a layer, and each head reads r_v = W_Oᵀ r⁽ˡ⁾.

- ov: r⁽ˡ⁻¹⁾ = Σ_h W_Vᵀ W_Oᵀ r⁽ˡ⁾, Algorithm 1 as printed. It drops the residual connection, MLPs and norms.
- direct: r⁽ˡ⁾ = r (Eq. 11), each head's direct write to the direction.
- gradient: r⁽ˡ⁾ = the mean gradient of the projection at L with respect to attention's output, through all paths.

The ov direction can shrink tenfold a layer, which float32 cannot follow in a deep model, so traces are float64.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from einops import einsum, repeat
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digest, digests
from circuits.data.prompts import PromptsLike, texts_of
from circuits.data.starters import starter
from circuits.errors import CircuitsError
from circuits.refusal.direction import RefusalDirection

if TYPE_CHECKING:
    import pandas as pd

    from circuits.model.model import Model

METHODS = ("ov", "direct", "gradient")


@dataclass(frozen=True)
class Trace(Saved):
    method: str
    directions: Float[np.ndarray, "layer d_model"]
    readers: Float[np.ndarray, "layer head d_head"]  # r_v
    direction: RefusalDirection
    prompt_hashes: tuple[str, ...] = ()

    @property
    def layer(self) -> int:
        return self.direction.layer

    @property
    def model(self) -> Identity:
        return self.direction.model

    @property
    def lengths(self) -> Float[np.ndarray, "layer head"]:
        return np.linalg.norm(self.readers, axis=-1)

    @property
    def unit_readers(self) -> Float[np.ndarray, "layer head d_head"]:
        """Safe in any precision. Scores along them, times `lengths`, are scores along `readers`."""
        return self.readers / np.where(self.lengths > 0, self.lengths, 1)[..., None]

    @property
    def key(self) -> str:
        """Tells this trace from any other, so that scores along different ones are never compared."""
        return digest(self.readers.tobytes().hex())

    def to_frame(self) -> pd.DataFrame:
        """Each layer's direction: its length, and its cosine with the refusal direction."""
        import pandas as pd

        length = np.linalg.norm(self.directions, axis=-1)
        cosine = self.directions @ self.direction.vector / np.where(length > 0, length, 1)
        return pd.DataFrame({"layer": range(self.layer + 1), "length": length, "cosine": cosine})

    def __repr__(self) -> str:
        return f"Trace({self.method}, layers 0 to {self.layer} of {self.model.name})"


def backtrace(
    model: Model, direction: RefusalDirection, method: str = "ov", *, prompts: PromptsLike | None = None
) -> Trace:
    """`prompts` are those that the gradient is averaged over; by default the harmful starter set's fitting part."""
    require_method(method)
    direction.model.require(model.identity, "direction")
    directions = repeat(direction.vector, "d_model -> layer d_model", layer=direction.layer + 1).astype(np.float64)
    texts: tuple[str, ...] = ()
    if method == "gradient":
        texts = texts_of(starter("harmful").split().fit if prompts is None else prompts)
        directions[:] = model.attention_gradients(texts, direction.vector, direction.layer).mean(axis=0)

    readers = []
    for layer in reversed(range(direction.layer + 1)):
        readers.append(head_readers(model, layer, directions[layer]))
        if method == "ov" and layer > 0:
            w_v = model.anatomy.value_weights(layer).cpu().numpy()
            directions[layer - 1] = einsum(w_v, readers[-1], "head d_head d_model, head d_head -> d_model")
    return Trace(method, directions, np.stack(readers[::-1]), direction, digests(texts))


def head_readers(model: Model, layer: int, vector: Float[np.ndarray, " d_model"]) -> Float[np.ndarray, "head d_head"]:
    w_o = model.anatomy.output_weights(layer).cpu().numpy()
    return einsum(w_o, vector, "head d_head d_model, d_model -> head d_head")


def require_method(method: str) -> None:
    if method not in METHODS:
        raise CircuitsError(f"Unknown tracing method {method!r}. Choose from {', '.join(METHODS)}.")
