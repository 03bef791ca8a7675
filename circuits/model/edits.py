"""Edits to head outputs at a prompt's last token. They are hooks that last for one call; no weight changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from circuits.errors import CircuitsError

if TYPE_CHECKING:
    from torch import Tensor

    from circuits.model.anatomy import Anatomy, Hooks

Head = tuple[int, int]  # layer, head

_IN_RUNNER = ContextVar("in_runner", default=False)


@dataclass(frozen=True)
class HeadEdit:
    """Add `vectors` to the outputs of `heads` (before W_O), or with `replace` put them in their place.

    With a leading prompt axis, each prompt gets its own vectors. `HeadEdit()` changes nothing.
    """

    heads: Sequence[Head] = ()
    vectors: Float[np.ndarray, "*prompt edited d_head"] | float = 0.0
    replace: bool = False

    @classmethod
    def zero(cls, heads: Sequence[Head]) -> HeadEdit:
        return cls(heads, replace=True)

    def spread(self, anatomy: Anatomy, prompts: int) -> Float[np.ndarray, "prompt edited d_head"]:
        """The vectors for that many prompts, checked against the model."""
        for layer, head in self.heads:
            if not (0 <= layer < anatomy.n_layers and 0 <= head < anatomy.n_heads):
                raise CircuitsError(f"This model has no head {head} in layer {layer}.")
        shape = (prompts, len(self.heads), anatomy.d_head)
        try:
            return np.broadcast_to(self.vectors, shape)
        except ValueError as error:
            raise CircuitsError(
                f"An edit's vectors are {np.shape(self.vectors)}, which does not fit {shape}."
            ) from error

    def __repr__(self) -> str:
        return f"HeadEdit({'replace' if self.replace else 'add to'} {list(self.heads)})"


class Conditions:
    """Edits that each of a set of prompts is run under."""

    def __init__(self, anatomy: Anatomy, edits: Sequence[HeadEdit], prompts: int) -> None:
        if not len(edits):
            raise CircuitsError("There are no edits to run. HeadEdit() is the unedited model.")
        self.anatomy, self.edits = anatomy, edits
        self._vectors = [edit.spread(anatomy, prompts) for edit in edits]

    def __len__(self) -> int:
        return len(self.edits)

    def hooks(self, prompt: Int[np.ndarray, " row"], condition: Int[np.ndarray, " row"], at: tuple[Any, Any]) -> Hooks:
        """`at` indexes each row's last token in a [batch, position, width] activation."""
        shape = (len(prompt), self.anatomy.n_heads, self.anatomy.d_head)
        keep: dict[int, np.ndarray] = defaultdict(lambda: np.ones(shape, np.float32))
        add: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(shape, np.float32))
        for index in np.unique(condition):
            rows, edit = np.flatnonzero(condition == index), self.edits[index]
            for column, (layer, head) in enumerate(edit.heads):
                keep[layer][rows, head] = not edit.replace
                add[layer][rows, head] = self._vectors[index][prompt[rows], column]

        def apply(layer: int, z: Tensor) -> Tensor:
            edited, exact = z.clone(), z[at].float()
            kept, added = (exact.new_tensor(part[layer]).view_as(exact) for part in (keep, add))
            edited[at] = (exact * kept + added).to(z.dtype)
            return edited

        return [(layer, "z", partial(apply, layer)) for layer in add]


@contextmanager
def running() -> Iterator[None]:
    """Marks the runner's own passes, where a position in the batch is not a position in a prompt."""
    token = _IN_RUNNER.set(True)
    try:
        yield
    finally:
        _IN_RUNNER.reset(token)


def lens_hooks(anatomy: Anatomy, edit: HeadEdit, position: int) -> list[tuple[str, Any]]:
    """An edit in TransformerLens's own form, for `run_with_hooks` and `bridge.hooks`."""

    def apply(layer: int, z: Tensor, hook: Any) -> Tensor | None:
        if _IN_RUNNER.get():
            raise CircuitsError("model.hooks is for your own calls on model.bridge. Here, use model.edited_replies.")
        if z.shape[1] == 1:  # a cached decoding step: the edit is already in the keys and values
            return z
        rows = np.arange(len(z))
        hooks = Conditions(anatomy, [edit], len(z)).hooks(rows, 0 * rows, (rows, position))
        return next(function for at, _, function in hooks if at == layer)(z)

    return [(f"blocks.{layer}.attn.hook_z", partial(apply, layer)) for layer in sorted({at[0] for at in edit.heads})]
