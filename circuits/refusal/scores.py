"""What heads and MLPs write along the refusal direction at the last token (Eq. 3 and 11). One forward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from einops import einsum
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digests
from circuits.data.prompts import Prompts, PromptsLike
from circuits.refusal.direction import RefusalDirection
from circuits.refusal.tracing import Trace, head_readers

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from circuits.model.anatomy import Block
    from circuits.model.model import Model
    from circuits.model.runner import Reduce


@dataclass(frozen=True)
class HeadScores(Saved):
    values: Float[np.ndarray, "prompt layer head"]
    method: str
    trace_key: str
    model: Identity
    prompt_hashes: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        return long_frame(("prompt", "layer", "head"), score=self.values)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return "HeadScores({} prompts × {} layers × {} heads, {})".format(*self.values.shape, self.method)


@dataclass(frozen=True)
class ComponentScores(Saved):
    """Every head's and MLP's direct write to the direction, in all layers."""

    heads: Float[np.ndarray, "prompt layer head"]
    mlps: Float[np.ndarray, "prompt layer"]
    model: Identity
    prompt_hashes: tuple[str, ...]

    @property
    def values(self) -> Float[np.ndarray, "prompt layer component"]:
        """The heads, then the MLP."""
        return np.concatenate([self.heads, self.mlps[..., None]], axis=-1)

    def to_frame(self) -> pd.DataFrame:
        frame = long_frame(("prompt", "layer", "component"), score=self.values)
        return frame.assign(component=np.array([*map(str, range(self.heads.shape[-1])), "MLP"])[frame["component"]])

    def __repr__(self) -> str:
        return "ComponentScores({} prompts × {} layers × {} heads and the MLP)".format(*self.heads.shape)


@dataclass(frozen=True)
class Scores(Saved):
    traced: HeadScores
    components: ComponentScores


def score_heads(model: Model, trace: Trace, prompts: PromptsLike) -> HeadScores:
    """s = ⟨head output, r_v⟩ for every head up to the direction's layer."""
    trace.model.require(model.identity, "trace")
    prompts = Prompts.read(prompts)
    readers = trace.unit_readers
    found = model.read(prompts, lambda block: {"traced": project(block, readers)}, range(trace.layer + 1))
    return _head_scores(model, trace, prompts, found["traced"])


def score_components(model: Model, direction: RefusalDirection, prompts: PromptsLike) -> ComponentScores:
    direction.model.require(model.identity, "direction")
    return _components(model, direction, Prompts.read(prompts), lambda _block: {})[0]


def score_both(model: Model, trace: Trace, prompts: Prompts) -> Scores:
    """`score_heads` and `score_components` from one pass."""
    trace.model.require(model.identity, "trace")
    padded = np.pad(trace.unit_readers, ((0, model.n_layers - trace.layer - 1), (0, 0), (0, 0)))
    components, found = _components(model, trace.direction, prompts, lambda block: {"traced": project(block, padded)})
    return Scores(_head_scores(model, trace, prompts, found["traced"][:, : trace.layer + 1]), components)


def _head_scores(model: Model, trace: Trace, prompts: Prompts, along_units: np.ndarray) -> HeadScores:
    return HeadScores(along_units * trace.lengths, trace.method, trace.key, model.identity, digests(prompts))


def _components(
    model: Model, direction: RefusalDirection, prompts: Prompts, also: Reduce
) -> tuple[ComponentScores, dict[str, np.ndarray]]:
    readers = direct_readers(model, direction)

    def reduce(block: Block) -> dict[str, Tensor]:
        return {"heads": project(block, readers), "mlps": block.mlp_out @ block.tensor(direction.vector), **also(block)}

    found = model.read(prompts, reduce)
    return ComponentScores(found["heads"], found["mlps"], model.identity, digests(prompts)), found


def direct_readers(model: Model, direction: RefusalDirection) -> Float[np.ndarray, "layer head d_head"]:
    return np.stack([head_readers(model, layer, direction.vector) for layer in range(model.n_layers)])


def project(block: Block, readers: Float[np.ndarray, "layer head d_head"]) -> Tensor:
    return einsum(block.heads, block.tensor(readers[block.layer]), "prompt head d_head, head d_head -> prompt head")


def long_frame(axes: tuple[str, ...], **arrays: np.ndarray) -> pd.DataFrame:
    """A row for each index of equally shaped arrays."""
    import pandas as pd

    index = np.indices(next(iter(arrays.values())).shape)
    return pd.DataFrame({name: array.ravel() for name, array in (dict(zip(axes, index, strict=True)) | arrays).items()})
