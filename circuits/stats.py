"""Statistics that need no model.

Densities are Gaussian KDEs (Eq. 7, 8), binned and smoothed by FFT so that all columns are done at once:
O(samples + grid · log grid) a column, against O(samples · grid) for the direct sum.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from circuits.errors import CircuitsError

_TAIL = 4.0  # bandwidths of grid beyond the extreme samples
_STEPS_PER_BANDWIDTH = 6


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_resamples(cls, value: float, resampled: ArrayLike) -> Self:
        low, high = np.quantile(np.asarray(resampled), [0.025, 0.975])
        return cls(float(value), float(low), float(high))

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __repr__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Density:
    """One KDE a column, each on its own even grid, so that a narrow one beside a wide one loses nothing."""

    low: Float[np.ndarray, "column 1"]
    high: Float[np.ndarray, "column 1"]
    values: Float[np.ndarray, "column grid"]

    @classmethod
    def fit(cls, samples: Float[np.ndarray, "sample column"], bandwidth: float = 1.0) -> Self:
        """`bandwidth` multiplies Eq. 8's h = 1.06 · σ · n^(-1/5)."""
        x = np.ascontiguousarray(samples.T, dtype=np.float64)
        columns, n = x.shape
        h = bandwidth * 1.06 * x.std(axis=1, ddof=1, keepdims=True) * n**-0.2
        low, high = x.min(axis=1, keepdims=True) - _TAIL * h, x.max(axis=1, keepdims=True) + _TAIL * h
        size = 32 * int(np.ceil(_STEPS_PER_BANDWIDTH * ((high - low) / h).max() / 32))
        step = (high - low) / (size - 1)

        left, right_share = _cells((x - low) / step, size)
        mass = np.bincount(left.ravel(), 1 - right_share.ravel(), columns * size)
        mass += np.bincount(left.ravel() + 1, right_share.ravel(), columns * size)

        # Binning here and interpolating in `at` each add step² / 6 of variance, which the kernel gives back.
        variance = ((h / step) ** 2 - 1 / 3).astype(np.float32)
        kernel = np.exp(-2 * np.pi**2 * variance * np.fft.rfftfreq(size).astype(np.float32) ** 2)
        smooth = np.fft.irfft(np.fft.rfft(mass.reshape(columns, size).astype(np.float32)) * kernel, size)
        return cls(low, high, smooth.clip(min=0) / (n * step))

    def at(self, points: Float[np.ndarray, "column point"]) -> Float[np.ndarray, "column point"]:
        size = self.values.shape[1]
        left, right_share = _cells((points - self.low) * ((size - 1) / (self.high - self.low)), size)
        below = self.values.take(left)
        return below + right_share * (self.values.take(left + 1) - below)


def _cells(position: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The flat index of the grid point left of each [column, point] position, and the distance from it."""
    position = position.clip(0, size - 1.000001)
    left = position.astype(np.intp)
    return left + size * np.arange(len(position))[:, None], position - left


def overlap(x: ArrayLike, y: ArrayLike, bandwidth: float = 1.0) -> Float[np.ndarray, "..."]:
    """The overlap coefficient ∫ min(p, q) (Eq. 4) of two [sample, ...] arrays, for every trailing index.

    A constant column is a point mass: it overlaps an equal constant fully and anything else not at all.
    """
    x, y = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if x.ndim == 0 or y.ndim == 0 or x.shape[1:] != y.shape[1:] or min(len(x), len(y)) < 2:
        raise CircuitsError(f"Overlap needs two [sample, ...] arrays of 2 or more samples, not {x.shape}, {y.shape}.")
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise CircuitsError("Overlap needs finite values; the input holds NaN or infinity.")
    if not bandwidth > 0:
        raise CircuitsError(f"The bandwidth factor must be positive, not {bandwidth}.")
    shape = x.shape[1:]
    x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
    x_varies, y_varies = np.ptp(x, axis=0) > 0, np.ptp(y, axis=0) > 0
    result = (~x_varies & ~y_varies & (x[0] == y[0])).astype(np.float64)

    if (varies := x_varies & y_varies).any():
        p, q = Density.fit(x[:, varies], bandwidth), Density.fit(y[:, varies], bandwidth)
        low = np.maximum(p.low, q.low)
        width = (np.minimum(p.high, q.high) - low).clip(min=0)
        size = max(p.values.shape[1], q.values.shape[1])
        points = low + width * ((np.arange(size) + 0.5) / size)
        result[varies] = np.minimum(p.at(points), q.at(points)).mean(axis=1) * width[:, 0]
    return result.clip(0, 1).reshape(shape)


def standardise(x: np.ndarray, reference: Float[np.ndarray, "sample ..."]) -> np.ndarray:
    """(x − μ) / σ with the reference's statistics (Eq. 5)."""
    return (x - reference.mean(axis=0, dtype=np.float64)) / spread(reference)


def spread(reference: Float[np.ndarray, "sample ..."]) -> Float[np.ndarray, "..."]:
    """The standard deviation, or 1 where the reference is constant, so that dividing by it is safe."""
    return np.where(np.ptp(reference, axis=0) > 0, reference.std(axis=0, ddof=1, dtype=np.float64), 1.0)


def jaccard(a: Iterable[Any], b: Iterable[Any]) -> float:
    """Eq. 9. Two empty sets agree."""
    a, b = set(a), set(b)
    return len(a & b) / len(a | b) if a | b else 1.0


def spearman(x: ArrayLike, y: ArrayLike) -> float:
    """Eq. 10, with tied values at their mean rank. NaN where either side is constant."""
    return pearson(ranks(x), ranks(y))


def pearson(x: ArrayLike, y: ArrayLike) -> float:
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(np.ravel(x), np.ravel(y))[0, 1])


def ranks(x: ArrayLike) -> Float[np.ndarray, " sample"]:
    """From 1, ties at their mean. scipy.stats has this too, but importing it costs more than reloading a result."""
    _, index, counts = np.unique(np.ravel(x), return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[index]


def auc(positive: ArrayLike, negative: ArrayLike) -> float:
    """Pr[positive > negative], with ties counting half."""
    positive, negative = np.ravel(positive), np.ravel(negative)
    labels = np.arange(len(positive) + len(negative)) < len(positive)
    return float(weighted_auc(np.concatenate([positive, negative]), labels, np.ones((len(labels), 1)))[0])


def weighted_auc(
    scores: Float[np.ndarray, " row"], positive: Bool[np.ndarray, " row"], weights: Float[np.ndarray, "row draw"]
) -> Float[np.ndarray, " draw"]:
    """The AUC under each column of row weights, such as a bootstrap's counts. One sort serves them all."""
    if positive.all() or not positive.any() or not np.isfinite(scores).all():
        raise CircuitsError("An AUC needs finite scores, and at least one from each class.")
    hits, others = weights[positive], weights[~positive]
    order = np.argsort(scores[~positive])
    lowest = np.concatenate([np.zeros_like(others[:1]), others[order].cumsum(axis=0)])  # weight of the n lowest
    below, up_to = (np.searchsorted(scores[~positive][order], scores[positive], side) for side in ("left", "right"))
    return (hits * (lowest[below] + lowest[up_to])).sum(axis=0) / (2 * hits.sum(axis=0) * lowest[-1])


def resample_groups(groups: Sequence[Any], times: int, rng: np.random.Generator) -> Iterator[Int[np.ndarray, " row"]]:
    """Bootstrap row indices. Rows of one group, such as attacks on one request, are drawn together."""
    names, group = np.unique(np.asarray(groups), return_inverse=True)
    for _ in range(times):
        drawn = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
        yield np.repeat(np.arange(len(group)), drawn[group])


def mean_estimate(values: Float[np.ndarray, "seed prompt"], groups: Sequence[str]) -> Estimate:
    """The mean, with a bootstrap over both seeds and requests."""
    rng, values = np.random.default_rng(0), values.astype(np.float64)
    resampled = [
        values[rng.integers(len(values), size=len(values))][:, rows].mean()
        for rows in resample_groups(groups, 1000, rng)
    ]
    return Estimate.from_resamples(values.mean(), resampled)


def rate_estimate(hits: Bool[np.ndarray, "seed prompt"], groups: Sequence[str]) -> Estimate:
    """A bootstrap collapses near 0 and 1, so its interval is widened to Wilson's where that reaches further."""
    boot = mean_estimate(hits, groups)
    floor = wilson(boot.value, len(set(groups)))
    return Estimate(boot.value, min(boot.low, floor.low), max(boot.high, floor.high))


def wilson(share: float, count: int) -> Estimate:
    z2 = 1.96**2 / count
    half = (z2 * share * (1 - share) + z2**2 / 4) ** 0.5
    return Estimate(share, max(0.0, (share + z2 / 2 - half) / (1 + z2)), min(1.0, (share + z2 / 2 + half) / (1 + z2)))


def gap_estimate(
    a: Bool[np.ndarray, "seed prompt"], b: Bool[np.ndarray, "seed prompt"], groups: Sequence[str]
) -> Estimate:
    """The difference of two rates, from their own intervals (Newcombe's method), so that it cannot collapse."""
    x, y = rate_estimate(a, groups), rate_estimate(b, groups)
    gap = x.value - y.value
    below, above = np.hypot(x.value - x.low, y.high - y.value), np.hypot(x.high - x.value, y.value - y.low)
    return Estimate(gap, gap - float(below), gap + float(above))
