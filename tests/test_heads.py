from dataclasses import replace

import numpy as np
import pytest

import circuits as cx


@pytest.fixture
def classify(toy_study):
    """Classify heads whose scores are unit normals around the given (benign, harmful, attack) means."""

    def run(*means, prompts=80, copies=1, **settings):
        rng = np.random.default_rng(0)
        sets = {}
        for name, centre in zip(("benign", "harmful", "attack"), np.transpose(means), strict=True):
            values = rng.normal(centre, size=(prompts, 1, len(means))).repeat(copies, axis=0)
            hashes = tuple(f"{name}{row // copies}" for row in range(len(values)))
            sets[name] = replace(toy_study.heads.benign, values=values, prompt_hashes=hashes)
        return cx.classify_heads(**sets, **settings)

    return run


def test_classes_follow_the_paper_and_show_the_sign(classify):
    heads = classify((0, 0, 9), (0, 6, 6), (0, 6, 0), (0, 6, 12), (0, -6, 0))
    frame = heads.to_frame()
    assert frame["label"].tolist() == ["weak", "salient", "compromised", "safety_aligned", "safety_aligned"]
    assert np.sign(frame["z_harmful"][1:]).tolist() == [1, 1, 1, -1]
    assert heads.counts()["below_benign"].tolist() == [0, 0, 1]
    b, h = heads.benign.values[:, 0], heads.harmful.values[:, 0]
    np.testing.assert_allclose(frame["z_harmful"], (h.mean(0) - b.mean(0)) / b.std(0, ddof=1))


def test_a_head_on_the_threshold_is_unstable(classify):
    heads = classify((0, 1.4, 1.4), (0, 8, 8))
    stability = heads.reclassify(heads.evidence.benign_overlap[0, 0], 0.3).stability[0]
    assert 0.2 < stability[0] < 0.8
    assert stability[1] == 1


def test_copies_of_a_request_do_not_narrow_the_bootstrap(classify):
    once, copied = (classify((0, 0, 1), prompts=30, copies=n).bootstrap.shift.std() for n in (1, 9))
    assert copied == pytest.approx(once, rel=0.25)


def test_shuffled_labels_show_what_chance_gives(classify):
    counts = classify(*[(0, 9, 9)] * 300, prompts=6).counts().loc["compromised"]
    assert counts["shuffled_mean"] > 1
    assert counts["heads"] <= counts["shuffled_95"]


def test_sweeps_equal_fresh_classifications(classify):
    means = [(0, h, a) for h in (1, 1.5, 2, 4) for a in np.arange(0, 5, 0.2)]
    heads = classify(*means, resamples=2)
    for threshold, row in heads.threshold_sweep().iterrows():
        fresh = classify(*means, threshold=threshold, resamples=2)
        assert row.tolist() == [len(fresh.salient), len(fresh.compromised), len(fresh.safety_aligned)]
    base, wide = set(heads.compromised), set(heads.reclassify(bandwidth=2.0).compromised)
    sweep = heads.bandwidth_sweep()
    assert sweep.loc[2.0, "jaccard_compromised"] == len(base & wide) / len(base | wide) < 1
    np.testing.assert_allclose(sweep.loc[1.0], 1)


def test_scores_from_different_traces_are_refused(toy, toy_study):
    other = cx.score_heads(toy, cx.backtrace(toy, toy_study.direction, "direct"), ["bad w1", "bad w2"])
    with pytest.raises(cx.CircuitsError, match="different traces"):
        cx.classify_heads(benign=toy_study.heads.benign, harmful=toy_study.heads.harmful, attack=other)
