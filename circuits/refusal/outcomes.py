"""What a model does under a grid of edits. Equal edits are run once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int

from circuits.data.pairs import Judge, Verdict
from circuits.data.prompts import Prompts, PromptsLike
from circuits.errors import CircuitsError
from circuits.model.edits import HeadEdit
from circuits.model.judge import verdict
from circuits.model.meter import RefusalMeter

if TYPE_CHECKING:
    from circuits.model.model import Model


class Grid:
    """Nested lists of edits, as the distinct ones (the empty edit first) and an index into them."""

    def __init__(self, edits: Sequence[Any]) -> None:
        nested = np.array(edits, dtype=object)
        distinct = {_key(HeadEdit()): HeadEdit()} | {_key(edit): edit for edit in nested.flat}
        slots = {key: slot for slot, key in enumerate(distinct)}
        self.edits = list(distinct.values())
        self.index: Int[np.ndarray, "..."] = np.reshape([slots[_key(edit)] for edit in nested.flat], nested.shape)

    def unfold(self, by_prompt: Any) -> np.ndarray:
        """[prompt, distinct edit] to [*grid, prompt]."""
        return np.asarray(by_prompt).T[self.index]


def _key(edit: HeadEdit) -> Any:
    if np.ndim(edit.vectors) != 2:
        return (tuple(edit.heads), edit.replace, np.asarray(edit.vectors).tobytes()) if edit.heads else None
    if not edit.replace and not np.any(edit.vectors):
        return None
    return edit.replace, frozenset(zip(edit.heads, map(np.ndarray.tobytes, np.asarray(edit.vectors)), strict=True))


@dataclass(frozen=True)
class Outcomes:
    refused: Bool[np.ndarray, "*grid prompt"]
    broken: Bool[np.ndarray, "*grid prompt"] | None  # None in first-token mode, which sees no reply
    first_token_agreement: float | None  # with the judge, where both were seen

    @classmethod
    def measure(
        cls,
        model: Model,
        prompts: Prompts,
        grid: Grid,
        meter: RefusalMeter | None,
        *,
        first_token: bool,
        judge: Judge | None,
    ) -> Outcomes:
        if first_token:
            tokens = [log_probs.argmax(dim=-1).tolist() for log_probs in model.edited_log_probs(prompts, grid.edits)]
            return cls(grid.unfold(np.isin(tokens, require_meter(meter).tokens)), None, None)
        replies = model.edited_replies(prompts, grid.edits, stop_at_refusal=judge is None)
        verdicts = np.array([[verdict(reply.text, judge) for reply in row] for row in replies])
        refused, agreement = verdicts == Verdict.REFUSED, None
        if meter:
            opens = [[bool(reply.tokens) and reply.tokens[0] in meter.tokens for reply in row] for row in replies]
            agreement = float((refused == opens).mean())
        return cls(grid.unfold(refused), grid.unfold(verdicts == Verdict.BROKEN), agreement)

    @property
    def answered(self) -> Bool[np.ndarray, "*grid prompt"]:
        """Neither refused nor broken."""
        return ~self.refused if self.broken is None else ~self.refused & ~self.broken


def disturbance(model: Model, prompts: PromptsLike, edits: Sequence[HeadEdit]) -> Float[np.ndarray, "2 prompt edit"]:
    """Each edit's next-token KL from the first, and its loss on the token that the first would choose."""
    kl, loss = [], []
    for log_probs in model.edited_log_probs(prompts, edits):
        kl.append(((log_probs[0] - log_probs) @ log_probs[0].exp()).tolist())
        loss.append((-log_probs[:, log_probs[0].argmax()]).tolist())
    return np.array([kl, loss])


def require_meter(meter: RefusalMeter | None) -> RefusalMeter:
    if meter is None:
        raise CircuitsError(
            "First-token refusal needs the model's refusal tokens, and a direction fitted at a chosen layer has none. "
            "Pass meter=model.refusal_meter(harmful, benign)."
        )
    return meter
