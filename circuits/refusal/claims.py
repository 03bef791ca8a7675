"""The paper's claims, tested on one model.

A claim is a quantity and a bar. It holds if the quantity's 95% interval lies above the bar, does not hold if it lies
below, and otherwise there is not enough data. The bars lie below the figures that the paper gives.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from circuits.data.prompts import canonical
from circuits.refusal.attribution import ATTACK_TEMPLATE
from circuits.refusal.causal import CausalTests
from circuits.refusal.heads import COMPROMISED, SAFETY_ALIGNED
from circuits.refusal.study import Study
from circuits.stats import Estimate, resample_groups

if TYPE_CHECKING:
    import pandas as pd

_MIN_HEADS = _MIN_SPLIT_PROMPTS = 5


@dataclass(frozen=True)
class Claim:
    claim: str
    figure: str
    quantity: str
    bar: float
    measured: Estimate | None

    @property
    def verdict(self) -> str:
        if self.measured and self.measured.low > self.bar:
            return "holds"
        if self.measured and self.measured.high < self.bar:
            return "does not hold"
        return "not enough data"


def check_claims(study: Study, causal: CausalTests | None = None) -> pd.DataFrame:
    """A row for each claim: holds, does not hold or not enough data. Without `causal`, those of section 4.2 only."""
    import pandas as pd

    if causal:
        causal.require_study(study)
    claims = [*_correlational(study), *(_causal(study, causal) if causal else ())]
    return pd.DataFrame({"claim": claim.claim, "verdict": claim.verdict} | vars(claim) for claim in claims)


def _correlational(study: Study) -> Iterator[Claim]:
    heads = study.heads
    quantity = "share of the plain request's signal kept"
    yield Claim("The refusal signal survives successful attacks", "Figure 1", quantity, 0.25, study.signal_kept)

    for name, label in (("compromised", COMPROMISED), ("safety-aligned", SAFETY_ALIGNED)):
        excess = (heads.labels == label).sum() - heads.chance_counts(label)
        measured = Estimate.from_resamples(excess.mean(), excess)
        yield Claim(f"There are {name} heads", "Figure 4", "heads beyond those with shuffled labels", 0.5, measured)

    def share(label: int, early: bool) -> Estimate | None:
        by_layer = (np.concatenate([heads.labels[None], heads.resampled_labels]) == label).sum(axis=-1)
        if by_layer[0].sum() < _MIN_HEADS:
            return None
        by_layer = by_layer[by_layer.any(axis=1)]
        inside = (np.arange(len(heads.labels)) < len(heads.labels) / 3) == early
        shares = by_layer[:, inside].sum(axis=1) / by_layer.sum(axis=1)
        return Estimate.from_resamples(shares[0], shares)

    quantity = "share in the first third of the analysed layers"
    yield Claim("Compromised heads sit in early layers", "Figure 4", quantity, 0.5, share(COMPROMISED, early=True))
    quantity = "share after the first third"
    yield Claim(
        "Safety-aligned heads sit in middle layers", "Figure 4", quantity, 0.75, share(SAFETY_ALIGNED, early=False)
    )


def _causal(study: Study, causal: CausalTests) -> Iterator[Claim]:
    for rule, dose, control in (("paper", "α = 0.8", "random"), ("natural", "the natural dose", "matched")):
        curve, later = causal.curves.get(rule), causal.downstream.get(rule)
        yield Claim(
            f"Suppressing compromised heads at {dose} undoes refusal",
            "Figure 5",
            f"non-refusal rate above that of {control} controls",
            0.25,
            curve.advantage(control) if curve else None,
        )
        yield Claim(
            f"Suppressing safety-aligned heads at {dose} weakens later layers",
            "Figure 6",
            f"drop in mean absolute activation beyond that of {control} controls",
            0.05,
            later.drop("target", against=control) if later else None,
        )

    attribution = causal.attribution
    from_template = attribution.sums[attribution.has_split, ..., ATTACK_TEMPLATE]
    requests = list(map(canonical, compress(attribution.requests, attribution.has_split)))
    for label, sign, effect in ((COMPROMISED, -1, "lower compromised"), (SAFETY_ALIGNED, 1, "raise safety-aligned")):
        members = from_template[:, study.heads.labels == label]
        measured = None
        if members.size and len(members) >= _MIN_SPLIT_PROMPTS:
            resamples = resample_groups(requests, 1000, np.random.default_rng(0))
            medians = [sign * np.median(members[rows].mean(axis=0)) for rows in (np.arange(len(members)), *resamples)]
            measured = Estimate.from_resamples(medians[0], medians[1:])
        quantity = "the median head's move that way, in benign standard deviations"
        yield Claim(f"Attack-template tokens {effect} heads", "Figure 7", quantity, 0.25, measured)
