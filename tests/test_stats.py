import numpy as np
import pytest
from scipy.integrate import trapezoid
from scipy.stats import binomtest, gaussian_kde, spearmanr

import circuits as cx
from circuits.stats import jaccard, rate_estimate, resample_groups, spearman, standardise, wilson

rng = np.random.default_rng(0)
CASES = {
    "shifted": (rng.normal(size=200), rng.normal(1, size=90)),
    "apart": (rng.normal(size=50), rng.normal(40, size=50)),
    "narrow in wide": (rng.normal(scale=0.004, size=100), rng.normal(size=100)),
    "heavy tails": (rng.standard_cauchy(400), rng.standard_cauchy(300)),
    "an outlier": (np.r_[rng.normal(size=999), 1e3], rng.normal(size=100)),
    "two modes": (np.r_[rng.normal(-3, size=40), rng.normal(3, size=40)], rng.normal(size=30)),
    "tiny and far from zero": (1e-20 * rng.normal(1e4, size=60), 1e-20 * rng.normal(1e4 + 1, size=60)),
    "two samples": (np.array([0.0, 1.0]), np.array([0.3, 2.0])),
    "ties": (rng.integers(3, size=80).astype(float), rng.integers(5, size=80).astype(float)),
}


def scipy_overlap(x, y, bandwidth):
    p, q = (gaussian_kde(s, bandwidth * 1.06 * len(s) ** -0.2) for s in (x, y))
    grid = np.sort(np.concatenate([np.linspace(s.min() - 9 * s.std(), s.max() + 9 * s.std(), 8000) for s in (x, y)]))
    return trapezoid(np.minimum(p(grid), q(grid)), grid)


@pytest.mark.parametrize("bandwidth", [0.2, 1.0, 2.0])
@pytest.mark.parametrize("case", CASES)
def test_overlap_equals_scipy(case, bandwidth):
    assert cx.overlap(*CASES[case], bandwidth) == pytest.approx(scipy_overlap(*CASES[case], bandwidth), abs=0.002)


def test_overlap_keeps_trailing_axes():
    scales = np.array([[1, 10, 1e-3], [5, 1, 1]])
    x, y = rng.normal(size=(70, 2, 3)) * scales, rng.normal(0.5, size=(40, 2, 3))
    expected = [[scipy_overlap(x[:, i, j], y[:, i, j], 1) for j in range(3)] for i in range(2)]
    np.testing.assert_allclose(cx.overlap(x, y), expected, atol=0.002)


def test_constant_columns_are_point_masses():
    x = np.full((9, 3), 0.1)
    y = np.stack([np.full(9, 0.1), np.full(9, 2), np.arange(9)], axis=1)
    assert cx.overlap(x, y).tolist() == [1, 0, 0]
    assert np.abs(standardise(x, x)).max() < 1e-12


@pytest.mark.parametrize(("x", "y"), [([1], [1, 2]), ([1, np.nan], [1, 2]), ([[1, 2]] * 3, [[1]] * 3)])
def test_overlap_refuses_what_it_cannot_measure(x, y):
    with pytest.raises(cx.CircuitsError):
        cx.overlap(x, y)


def test_spearman_equals_scipy_with_ties():
    x, y = rng.integers(6, size=(2, 50))
    assert spearman(x, y) == pytest.approx(spearmanr(x, y).statistic)


def test_jaccard():
    assert (jaccard("abc", "bcd"), jaccard([], []), jaccard("a", [])) == (0.5, 1, 0)


def test_bootstrap_draws_whole_groups():
    for rows in resample_groups(["a", "b", "a", "c"], 20, rng):
        drawn = np.bincount(rows, minlength=4)
        assert drawn[0] == drawn[2]
        assert drawn[[0, 1, 3]].sum() == 3


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_wilson_equals_scipy(hits):
    ours, theirs = wilson(hits / 20, 20), binomtest(hits, 20).proportion_ci(method="wilson")
    np.testing.assert_allclose([ours.low, ours.high], theirs, atol=1e-4)


def test_rate_intervals_cover_when_attacks_share_a_request():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 3).astype(str)
    estimates = [rate_estimate(rng.random((1, 60)) < rng.beta(0.3, 0.7, 20).repeat(3), groups) for _ in range(60)]
    assert np.mean([estimate.low <= 0.3 <= estimate.high for estimate in estimates]) >= 0.9
