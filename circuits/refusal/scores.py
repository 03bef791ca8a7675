"""What heads and MLPs write along the refusal direction at the last token (Eq. 3 and 11). One forward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from einops import einsum
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digests
from circuits.data.prompts import Prompts, PromptsLike, canonical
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
    mean_output: Float[np.ndarray, "layer head d_head"]  # before W_O; sets the natural unit of an edit
    method: str
    trace_key: str
    model: Identity
    prompt_hashes: tuple[str, ...]  # of the canonical text, so that respellings of a request count as one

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
    return _traced(model, trace, Prompts.read(prompts), lambda _block: {}, trace.layer + 1)[0]


def score_components(model: Model, direction: RefusalDirection, prompts: PromptsLike) -> ComponentScores:
    prompts = Prompts.read(prompts)
    found = model.read(prompts, component_reader(model, direction))
    return ComponentScores(found["heads"], found["mlps"], model.identity, digests(prompts))


def score_both(model: Model, trace: Trace, prompts: Prompts) -> Scores:
    """`score_heads` and `score_components` from one pass."""
    traced, found = _traced(model, trace, prompts, component_reader(model, trace.direction), model.n_layers)
    return Scores(traced, ComponentScores(found["heads"], found["mlps"], model.identity, digests(prompts)))


def component_reader(model: Model, direction: RefusalDirection) -> Reduce:
    direction.model.require(model.identity, "direction")
    readers = np.stack([head_readers(model, layer, direction.vector) for layer in range(model.n_layers)])
    return lambda block: {"heads": _project(block, readers), "mlps": block.mlp_out @ block.tensor(direction.vector)}


def _traced(
    model: Model, trace: Trace, prompts: Prompts, also: Reduce, depth: int
) -> tuple[HeadScores, dict[str, np.ndarray]]:
    trace.model.require(model.identity, "trace")
    readers, total = trace.unit_readers, np.zeros(trace.readers.shape)

    def reduce(block: Block) -> dict[str, Tensor]:
        if block.layer > trace.layer:
            return also(block)
        total[block.layer] += block.z.sum(dim=0).cpu().numpy()
        return {"traced": _project(block, readers), **also(block)}

    found = model.read(prompts, reduce, range(depth))
    values, mean = found["traced"][:, : trace.layer + 1] * trace.lengths, (total / len(prompts)).astype(np.float32)
    return HeadScores(values, mean, trace.method, trace.key, model.identity, digests(map(canonical, prompts))), found


def _project(block: Block, readers: Float[np.ndarray, "layer head d_head"]) -> Tensor:
    return einsum(block.heads, block.tensor(readers[block.layer]), "prompt head d_head, head d_head -> prompt head")


def long_frame(axes: tuple[str, ...], **arrays: np.ndarray) -> pd.DataFrame:
    """A row for each index of equally shaped arrays."""
    import pandas as pd

    index = np.indices(next(iter(arrays.values())).shape)
    return pd.DataFrame({name: array.ravel() for name, array in (dict(zip(axes, index, strict=True)) | arrays).items()})
