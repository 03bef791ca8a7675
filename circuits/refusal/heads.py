"""The two-stage classes of heads (section 3.4), how far to trust them, and the sweeps of Appendix A. No model here.

A head is discriminative if its harmful and benign scores overlap less than one threshold. It is then harmful-salient
if its attack and harmful scores overlap at least the other; if not, compromised where attacks lower its score and
safety-aligned where they raise it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float, Int

from circuits.artifacts import Saved
from circuits.errors import CircuitsError, NotEnoughData
from circuits.model.edits import Head
from circuits.refusal.scores import HeadScores, long_frame
from circuits.stats import Estimate, jaccard, overlap, resample_groups, spearman, standardise

if TYPE_CHECKING:
    import pandas as pd

CLASSES = ("weak", "salient", "compromised", "safety_aligned")
WEAK, SALIENT, COMPROMISED, SAFETY_ALIGNED = range(4)
THRESHOLDS = tuple(step / 10 for step in range(1, 10))
BANDWIDTHS = tuple(step / 5 for step in range(1, 11))
_MIN_PROMPTS = 5


@dataclass(frozen=True)
class Evidence:
    """All that a class depends on. A leading axis, if any, runs over resamples."""

    benign_overlap: Float[np.ndarray, "... layer head"]  # harmful against benign
    attack_overlap: Float[np.ndarray, "... layer head"]  # harmful against attack
    shift: Float[np.ndarray, "... layer head"]  # mean attack − mean harmful, which has the sign of Eq. 5's difference

    @classmethod
    def measure(cls, benign: np.ndarray, harmful: np.ndarray, attack: np.ndarray, bandwidth: float) -> Self:
        shift = attack.mean(axis=0, dtype=np.float64) - harmful.mean(axis=0, dtype=np.float64)
        return cls(overlap(harmful, benign, bandwidth), overlap(harmful, attack, bandwidth), shift)

    @classmethod
    def stack(cls, many: Iterable[Self]) -> Self:
        columns = zip(*((one.benign_overlap, one.attack_overlap, one.shift) for one in many), strict=True)
        return cls(*(np.stack(column) for column in columns))

    def labels(self, threshold: float, attack_threshold: float) -> Int[np.ndarray, "... layer head"]:
        conditions = [self.benign_overlap >= threshold, self.attack_overlap >= attack_threshold, self.shift < 0]
        return np.select(conditions, [WEAK, SALIENT, COMPROMISED], SAFETY_ALIGNED)


@dataclass(frozen=True)
class HeadClasses(Saved):
    benign: HeadScores
    harmful: HeadScores
    attack: HeadScores
    threshold: float
    attack_threshold: float
    bandwidth: float
    seed: int
    evidence: Evidence
    bootstrap: Evidence
    shuffled: Evidence

    @property
    def labels(self) -> Int[np.ndarray, "layer head"]:
        """Indices into `CLASSES`."""
        return self._label(self.evidence)

    @property
    def salient(self) -> list[Head]:
        return _heads(self.labels, SALIENT)

    @property
    def compromised(self) -> list[Head]:
        return _heads(self.labels, COMPROMISED)

    @property
    def safety_aligned(self) -> list[Head]:
        return _heads(self.labels, SAFETY_ALIGNED)

    @property
    def resampled_labels(self) -> Int[np.ndarray, "resample layer head"]:
        return self._label(self.bootstrap)

    @property
    def stability(self) -> Float[np.ndarray, "layer head"]:
        """The share of bootstrap resamples in which each head keeps its class."""
        return (self.resampled_labels == self.labels).mean(axis=0)

    @property
    def example(self) -> Head:
        """The head that attacks move most: a compromised one if there is one, or else any that is not constant."""
        varying = _heads(np.ptp(self.harmful.values, axis=0) > 0, True)
        return min(self.compromised or self.safety_aligned or varying, key=lambda at: self.evidence.attack_overlap[at])

    def standardised(self, scores: HeadScores) -> Float[np.ndarray, "layer head"]:
        """The mean score in benign standard deviations (Eq. 5)."""
        return standardise(scores.values, self.benign.values).mean(axis=0)

    def reclassify(
        self, threshold: float | None = None, attack_threshold: float | None = None, bandwidth: float | None = None
    ) -> HeadClasses:
        """Other settings, no model. `threshold` alone sets both stages. Only a new bandwidth recomputes anything."""
        first, second = (self.threshold, self.attack_threshold) if threshold is None else (threshold, threshold)
        first, second = _thresholds(first, second if attack_threshold is None else attack_threshold)
        if bandwidth is None or bandwidth == self.bandwidth:
            return replace(self, threshold=first, attack_threshold=second)
        return classify_heads(
            benign=self.benign,
            harmful=self.harmful,
            attack=self.attack,
            threshold=first,
            attack_threshold=second,
            bandwidth=bandwidth,
            resamples=len(self.bootstrap.shift),
            seed=self.seed,
        )

    def chance_counts(self, label: int) -> Int[np.ndarray, " shuffle"]:
        """A class's size when the labels that define it are shuffled.

        For salient heads those are benign and harmful. The other two keep the real first stage and have request and
        attack shuffled, a harder test than shuffling both stages.
        """
        stages, first = (self.evidence, self.shuffled) if label == SALIENT else (self.shuffled, self.evidence)
        return (self._label(replace(stages, benign_overlap=first.benign_overlap)) == label).sum(axis=(1, 2))

    def counts(self) -> pd.DataFrame:
        """Each class's size with its bootstrap interval, beside its size with shuffled labels."""
        import pandas as pd

        inverted = self.standardised(self.harmful) < 0
        rows = {}
        for label in (SALIENT, COMPROMISED, SAFETY_ALIGNED):
            members, by_chance = self.labels == label, self.chance_counts(label)
            resampled = (self.resampled_labels == label).sum(axis=(1, 2))
            # Copies in a resample roughen its densities and inflate the count, so the interval is recentred.
            size = Estimate.from_resamples(members.sum(), (resampled - np.median(resampled) + members.sum()).clip(0))
            rows[CLASSES[label]] = {
                "heads": int(size.value),
                "low": int(size.low),
                "high": int(np.ceil(size.high)),
                "stable": int((self.stability[members] >= 0.8).sum()),
                "below_benign": int(inverted[members].sum()),
                "shuffled_mean": by_chance.mean(),
                "shuffled_95": np.quantile(by_chance, 0.95),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("class")

    def threshold_sweep(self, thresholds: Sequence[float] = THRESHOLDS) -> pd.DataFrame:
        """Table A1: class sizes with both stages at each threshold."""
        import pandas as pd

        sizes = [np.bincount(self.evidence.labels(t, t).ravel(), minlength=len(CLASSES)) for t in thresholds]
        return pd.DataFrame(sizes, pd.Index(thresholds, name="threshold"), CLASSES).drop(columns="weak")

    def bandwidth_sweep(self, bandwidths: Sequence[float] = BANDWIDTHS) -> pd.DataFrame:
        """Table A3: agreement of the sets (Jaccard) and of the overlaps' ranks (Spearman) with this bandwidth's."""
        import pandas as pd

        def compare(other: Evidence) -> dict[str, float]:
            labels = self._label(other)
            return {
                "jaccard_compromised": jaccard(_heads(labels, COMPROMISED), self.compromised),
                "jaccard_safety_aligned": jaccard(_heads(labels, SAFETY_ALIGNED), self.safety_aligned),
                "spearman_benign": spearman(other.benign_overlap, self.evidence.benign_overlap),
                "spearman_attack": spearman(other.attack_overlap, self.evidence.attack_overlap),
            }

        return pd.DataFrame([compare(self._measure(b)) for b in bandwidths], pd.Index(bandwidths, name="bandwidth"))

    def labels_at(self, bandwidth: float) -> Int[np.ndarray, "layer head"]:
        return self._label(self._measure(bandwidth))

    def to_frame(self) -> pd.DataFrame:
        """A head a row. A negative z_harmful marks a head that scores harmful prompts below benign ones."""
        return long_frame(
            ("layer", "head"),
            label=np.array(CLASSES)[self.labels],
            stability=self.stability,
            benign_overlap=self.evidence.benign_overlap,
            attack_overlap=self.evidence.attack_overlap,
            z_harmful=self.standardised(self.harmful),
            z_attack=self.standardised(self.attack),
        )

    def _measure(self, bandwidth: float) -> Evidence:
        return Evidence.measure(self.benign.values, self.harmful.values, self.attack.values, bandwidth)

    def _label(self, evidence: Evidence) -> np.ndarray:
        return evidence.labels(self.threshold, self.attack_threshold)

    def __repr__(self) -> str:
        return (
            f"HeadClasses({len(self.compromised)} compromised, {len(self.safety_aligned)} safety-aligned, "
            f"{len(self.salient)} salient of {self.labels.size} heads)"
        )


def classify_heads(
    *,
    benign: HeadScores,
    harmful: HeadScores,
    attack: HeadScores,
    threshold: float = 0.5,
    attack_threshold: float | None = None,
    bandwidth: float = 1.0,
    resamples: int = 100,
    seed: int = 0,
) -> HeadClasses:
    """Classify every head. `harmful` and `attack` of equal length are taken as pairs, row by row."""
    thresholds = _thresholds(threshold, threshold if attack_threshold is None else attack_threshold)
    if resamples < 1:
        raise CircuitsError(f"resamples must be at least 1, not {resamples}.")
    for name, scores in (("benign", benign), ("harmful", harmful), ("attack", attack)):
        benign.model.require(scores.model, "set of benign scores")
        if scores.trace_key != benign.trace_key:
            raise CircuitsError(f"The {name} and benign scores come from different traces. Score all sets with one.")
        if (distinct := len(set(scores.prompt_hashes))) < _MIN_PROMPTS:
            raise NotEnoughData(f"{distinct} distinct {name} prompts cannot give a density. Use 20 or more.")

    b, h, a = benign.values, harmful.values, attack.values
    paired = len(h) == len(a)
    rng = np.random.default_rng(seed)

    def resampled() -> Evidence:
        b_rows, h_rows, a_rows = (next(resample_groups(s.prompt_hashes, 1, rng)) for s in (benign, harmful, attack))
        return Evidence.measure(b[b_rows], h[h_rows], a[h_rows if paired else a_rows], bandwidth)

    def shuffled() -> Evidence:
        not_benign, not_harmful = _deal(benign, harmful, rng)
        if paired:
            request = np.unique(harmful.prompt_hashes, return_inverse=True)[1]
            swap = (rng.permutation(request.max() + 1) % 2 == 1)[request, None, None]
            first, second = np.where(swap, a, h), np.where(swap, h, a)
        else:
            first, second = _deal(harmful, attack, rng)
        shift = second.mean(axis=0) - first.mean(axis=0)
        return Evidence(overlap(not_benign, not_harmful, bandwidth), overlap(first, second, bandwidth), shift)

    evidence = Evidence.measure(b, h, a, bandwidth)
    controls = (Evidence.stack(draw() for _ in range(resamples)) for draw in (resampled, shuffled))
    return HeadClasses(benign, harmful, attack, *thresholds, bandwidth, seed, evidence, *controls)


def _deal(x: HeadScores, y: HeadScores, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Pool two sets and deal them out again. Copies of a prompt stay together."""
    prompt = np.unique([f"x{h}" for h in x.prompt_hashes] + [f"y{h}" for h in y.prompt_hashes], return_inverse=True)[1]
    to_x = (rng.permutation(prompt.max() + 1) < len(set(x.prompt_hashes)))[prompt]
    pooled = np.concatenate([x.values, y.values])
    return pooled[to_x], pooled[~to_x]


def _heads(labels: Int[np.ndarray, "layer head"], label: int) -> list[Head]:
    return [(layer, head) for layer, head in np.argwhere(labels == label).tolist()]


def _thresholds(first: float, second: float) -> tuple[float, float]:
    if not (0 < first <= 1 and 0 < second <= 1):
        raise CircuitsError(f"Overlap thresholds must be above 0 and at most 1, not {first} and {second}.")
    return first, second
