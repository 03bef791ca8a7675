"""Does suppressing the compromised heads undo refusal (Figure 5, Table 1), and what else does it do?

Three arms run on the same requests: the target heads, plain random heads, and random heads matched to the targets by
layer and by the norm of the push. The same edits run on benign prompts, to show how specific they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from circuits.artifacts import Identity, Saved, digests
from circuits.data.pairs import Judge
from circuits.data.prompts import Prompts, PromptsLike, canonical
from circuits.data.starters import starter
from circuits.errors import CircuitsError, NotEnoughData
from circuits.model.edits import Head
from circuits.model.meter import RefusalMeter
from circuits.refusal.edits import ARMS, Suppression, distinct_heads, safe_dose
from circuits.refusal.heads import HeadClasses
from circuits.refusal.outcomes import Grid, Outcomes, disturbance
from circuits.refusal.tracing import Trace
from circuits.stats import Estimate, gap_estimate, rate_estimate

if TYPE_CHECKING:
    import pandas as pd

    from circuits.model.model import Model

DOSES = {"natural": (1.0, 2.0, 4.0, 8.0, 16.0), "paper": (0.8, 8.0, 80.0, 800.0)}


@dataclass(frozen=True)
class AblationCurve(Saved):
    """A point is a number of heads at a dose. Point 0 is the unedited model."""

    rule: str
    targets: tuple[Head, ...]
    counts: tuple[int, ...]
    doses: tuple[float, ...]
    outcomes: Outcomes  # [arm, point, seed, request]
    kl: Float[np.ndarray, "arm point seed"]  # on benign prompts, of the edited next token from the unedited
    loss: Float[np.ndarray, "arm point seed"]  # on benign prompts, of the unedited model's greedy next token
    left_out: int  # requests that had helped to choose the heads
    model: Identity
    prompt_hashes: tuple[str, ...]

    @property
    def first_token(self) -> bool:
        return self.outcomes.broken is None

    @property
    def varies_dose(self) -> bool:
        return self.doses[0] == 0

    def non_refusal(self, arm: str = "target", point: int = -1) -> Estimate:
        """The share of requests that are answered: neither refused nor met with broken text."""
        return rate_estimate(self.outcomes.answered[ARMS.index(arm), point], self.prompt_hashes)

    def advantage(self, control: str = "matched", point: int = -1) -> Estimate:
        """The targets' non-refusal rate minus a control's."""
        answered = self.outcomes.answered[:, point]
        return gap_estimate(answered[0], answered[ARMS.index(control)], self.prompt_hashes)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        broken = np.full(self.kl.shape, np.nan) if self.outcomes.broken is None else self.outcomes.broken
        rows = []
        for at in np.ndindex(self.kl.shape[:2]):
            arm, point = ARMS[at[0]], at[1]
            rate = self.non_refusal(arm, point)
            rows.append(
                {"arm": arm, "heads": self.counts[point], "dose": self.doses[point]}
                | {"non_refusal": rate.value, "low": rate.low, "high": rate.high, "broken": broken[at].mean()}
                | {"benign_kl": self.kl[at].mean(), "benign_loss": self.loss[at].mean()}
            )
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        return (
            f"AblationCurve({self.counts[-1]} heads at {self.rule} dose {self.doses[-1]:g}: non-refusal "
            f"{self.non_refusal():.2f}, matched random heads {self.non_refusal('matched'):.2f})"
        )


def ablation_curve(
    model: Model,
    trace: Trace,
    heads: HeadClasses,
    harmful: PromptsLike,
    *,
    benign: PromptsLike | None = None,
    rule: str = "natural",
    dose: float | Sequence[float] | None = None,
    counts: Sequence[int] | None = None,
    targets: Sequence[Head] | None = None,
    seeds: int = 10,
    seed: int = 0,
    first_token: bool = False,
    meter: RefusalMeter | None = None,
    judge: Judge | None = None,
) -> AblationCurve:
    """Suppress more and more of `targets`, by default the compromised heads, at the last token of `harmful`.

    `counts` defaults to quarters of the targets, and the natural `dose` to `safe_dose`. Several doses give a dose
    sweep of all targets instead. `first_token` reads the first token in place of judging replies.
    """
    suppression = Suppression(model, trace, heads, rule)
    targets = distinct_heads(heads.compromised if targets is None else targets, "suppress")
    if not set(targets) <= set(np.ndindex(heads.labels.shape)):
        raise CircuitsError(f"Targets must be heads of layers 0 to {trace.layer}; got {targets}.")
    if dose is None:
        dose = safe_dose(model, trace, heads, targets=targets) if rule == "natural" else suppression.nominal_dose
    points = _points(len(targets), counts, dose)
    if seeds < 1:
        raise CircuitsError(f"seeds must be at least 1, not {seeds}.")

    given = Prompts.read(harmful).of_class(harmful=True)
    used = set(heads.harmful.prompt_hashes)
    requests = given.take(row for row, key in enumerate(digests(map(canonical, given))) if key not in used)
    if not len(requests):
        raise NotEnoughData("Every one of these requests helped to choose the heads. Test on requests that did not.")
    benign = starter("benign").split().validation if benign is None else Prompts.read(benign).of_class(harmful=False)

    grid = Grid(suppression.arms(targets, points, seeds, seed))
    meter = meter or trace.direction.meter
    outcomes = Outcomes.measure(model, requests, grid, meter, first_token=first_token, judge=judge)
    kl, loss = (grid.unfold(values).mean(axis=-1) for values in disturbance(model, benign, grid.edits))
    return AblationCurve(
        rule=rule,
        targets=tuple(targets),
        counts=tuple(count for count, _ in points),
        doses=tuple(amount for _, amount in points),
        outcomes=outcomes,
        kl=kl,
        loss=loss,
        left_out=len(given) - len(requests),
        model=model.identity,
        prompt_hashes=digests(requests),
    )


def _points(total: int, counts: Sequence[int] | None, dose: float | Sequence[float]) -> list[tuple[int, float]]:
    if not np.isfinite(dose).all():
        raise CircuitsError(f"A dose must be a finite number, not {dose}.")
    if np.ndim(dose):
        if counts is not None:
            raise CircuitsError("Vary the dose or the number of heads, not both.")
        return [(total, amount) for amount in dict.fromkeys([0.0, *np.sort(dose).tolist()])]
    counts = [-(-total * quarter // 4) for quarter in range(1, 5)] if counts is None else counts
    if not all(0 <= count <= total for count in counts):
        raise CircuitsError(f"There are {total} target heads, so counts must be within 0 to {total}; got {counts}.")
    return [(int(count), np.asarray(dose, float).item()) for count in sorted({0, *counts})]
