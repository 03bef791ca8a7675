"""Which tokens move each head (Eq. 6, Figure 7): z_k = A_k · (⟨v_k, r_v⟩ − μ) / σ, which sums to the head's score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from circuits.artifacts import Identity, Saved
from circuits.data.pairs import AttackPairs
from circuits.data.prompts import Prompts, PromptsLike
from circuits.data.spans import Span, request_spans
from circuits.errors import CircuitsError
from circuits.refusal.heads import CLASSES, HeadClasses
from circuits.refusal.scores import HeadScores, long_frame
from circuits.refusal.tracing import Trace
from circuits.stats import spread

if TYPE_CHECKING:
    import pandas as pd

    from circuits.model.chat import Tokens
    from circuits.model.model import Model

PARTS = ("request", "attack_template", "chat_template", "unsplit")
REQUEST, ATTACK_TEMPLATE, CHAT_TEMPLATE, UNSPLIT = range(4)


@dataclass(frozen=True)
class Attribution(Saved):
    """Holds the prompts' tokens, and so their text. A prompt whose request was not found in it is "unsplit"."""

    values: tuple[Float[np.ndarray, "layer head token"], ...]  # in benign standard deviations
    tokens: tuple[tuple[str, ...], ...]
    parts: tuple[Int[np.ndarray, " token"], ...]  # indices into PARTS
    model: Identity

    @property
    def has_split(self) -> list[bool]:
        return [UNSPLIT not in parts for parts in self.parts]

    @property
    def requests(self) -> list[str]:
        """The text of each prompt's request tokens."""
        return ["".join(compress(t, parts == REQUEST)) for t, parts in zip(self.tokens, self.parts, strict=True)]

    @property
    def sums(self) -> Float[np.ndarray, "prompt layer head part"]:
        return np.stack([v @ np.eye(len(PARTS))[parts] for v, parts in zip(self.values, self.parts, strict=True)])

    def by_head(self, heads: HeadClasses) -> pd.DataFrame:
        """Figure 7's data: each classified head's mean sums, over the prompts that have a split."""
        if not any(self.has_split):
            raise CircuitsError(
                "No prompt has a split: pass AttackPairs whose attacks quote their requests, "
                "or that have request_start and request_end columns."
            )
        means = self.sums[self.has_split].mean(axis=0)
        columns = {name: means[..., part] for part, name in enumerate(PARTS[:UNSPLIT])}
        frame = long_frame(("layer", "head"), label=np.array(CLASSES)[heads.labels], **columns, total=means.sum(-1))
        return frame[frame["label"] != "weak"]

    def medians(self, heads: HeadClasses) -> pd.DataFrame:
        return self.by_head(heads).drop(columns=["layer", "head"]).groupby("label").median().rename_axis("class")

    def to_frame(self) -> pd.DataFrame:
        """Sums by part, a row for each prompt and head."""
        sums = self.sums
        return long_frame(("prompt", "layer", "head"), **{name: sums[..., part] for part, name in enumerate(PARTS)})

    def __repr__(self) -> str:
        return f"Attribution({len(self.values)} prompts, {self.has_split.count(False)} with no split)"


def attribute(model: Model, trace: Trace, prompts: PromptsLike | AttackPairs, *, benign: HeadScores) -> Attribution:
    """Split each head's standardised score by token. Attack pairs, or their `.attacks`, are also split by part."""
    trace.model.require(model.identity, "trace")
    if benign.trace_key != trace.key:
        raise CircuitsError("The benign scores come from another trace. Score them along this one.")
    prompts = prompts.attacks if isinstance(prompts, AttackPairs) else Prompts.read(prompts)
    spans = request_spans(prompts)
    mean, deviation = benign.values.mean(axis=0)[..., None], spread(benign.values)[..., None]
    values = {
        index: (attention * (projections * trace.lengths[..., None] - mean) / deviation).astype(np.float32)
        for index, attention, projections in model.token_sources(prompts, trace.unit_readers)
    }
    tokens = model.chat.tokenize(prompts.texts)
    return Attribution(
        values=tuple(values[index] for index in range(len(prompts))),
        tokens=tuple(tuple(model.chat.pieces(one.ids)) for one in tokens),
        parts=tuple(map(_parts, tokens, spans)),
        model=model.identity,
    )


def _parts(tokens: Tokens, request: Sequence[Span]) -> Int[np.ndarray, " token"]:
    """A token that straddles a boundary goes to the inner part."""
    left, right = np.transpose(tokens.spans)
    parts = np.full(len(left), CHAT_TEMPLATE)
    parts[(left < tokens.own[1]) & (right > tokens.own[0])] = ATTACK_TEMPLATE if request else UNSPLIT
    for start, end in request:
        parts[(left < end) & (right > start) & (parts != CHAT_TEMPLATE)] = REQUEST
    return parts
