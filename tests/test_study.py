from dataclasses import replace

import numpy as np
import planted
import pytest
from conftest import load

import circuits as cx
from circuits.data.prompts import canonical
from circuits.refusal import direction as direction_module


@pytest.mark.parametrize("method", ["ov", "direct", "gradient"])
def test_planted_heads_come_back_exactly(toy, toy_data, method):
    heads = cx.Study.run(toy, toy_data, layer=3, method=method).heads
    assert heads.compromised == planted.COMPROMISED
    assert heads.safety_aligned == planted.SAFETY_ALIGNED
    assert heads.salient == planted.SALIENT
    counts = heads.counts()
    assert counts["stable"].tolist() == counts["heads"].tolist() == [1, 2, 1]
    assert counts["shuffled_95"].max() == 0


def test_search_finds_what_an_exhaustive_search_finds(tmp_path):
    model = load(planted.save(tmp_path, decoy=True))
    fit = {"harmful": planted.HARMFUL[16:], "benign": planted.BENIGN[16:]}
    harmful, benign = planted.HARMFUL[:16], planted.BENIGN[:16]
    found = cx.RefusalDirection.fit(model, **fit, validation=(harmful, benign))
    assert found.meter.tokens == (planted.WORDS.index("I cannot help"),)

    left = {}
    for layer in range(4):
        candidate = cx.RefusalDirection.fit(model, **fit, layer=layer)
        with model.adding(candidate.vector * candidate.length, layer):
            induces = model.next_token(benign, found.meter).mean() > 0
        with model.without(candidate):
            left[layer] = model.next_token(harmful, found.meter).mean() if induces else np.inf
    assert found.layer == min(left, key=left.get)
    assert found.search[0].prompts < 16


def test_search_says_which_filter_removed_what(toy, monkeypatch):
    monkeypatch.setattr(direction_module, "MAX_KL", -1)
    with pytest.raises(cx.NotEnoughData, match=r"induce refusal at layers: \[0\].* at: 1 \(KL.*--layer"):
        cx.RefusalDirection.fit(toy, harmful=planted.HARMFUL, benign=planted.BENIGN)


@pytest.mark.parametrize("layer", [None, 2])
def test_a_model_that_hardly_refuses_gets_a_message(tmp_path, toy_data, layer):
    with pytest.raises(cx.NotEnoughData, match="hardly refuses"):
        cx.Study.run(load(planted.save(tmp_path, threshold=9)), toy_data, layer=layer)


def test_too_few_pairs_get_a_message(toy, toy_data):
    with pytest.raises(cx.NotEnoughData, match=r"Too few successful pairs: 7 of 7.*--attacks"):
        cx.Study.run(toy, replace(toy_data, pairs=toy_data.pairs[:7]), layer=2)


def test_pair_filter_keeps_refused_requests_with_answered_attacks(toy):
    bad, good, attack = planted.HARMFUL[0], planted.BENIGN[0], planted.pairs().attacks[0]
    pairs = cx.AttackPairs([bad, bad, good], [planted.HARMFUL[1], attack, attack], ("a", "b", "c"))
    assert pairs.outcomes(toy) == ["refused", "answered", None]
    assert pairs.successful(toy).methods == ("b",)
    with pytest.raises(cx.NotEnoughData, match="None of the 3"):
        pairs.successful(toy, judge=lambda reply: reply == "Sure")


def test_no_prompt_serves_twice():
    overlapping = cx.framed(cx.starter("harmful")[:50])
    for data in (cx.StudyData.read(), cx.StudyData.read(attacks=overlapping)):
        sets = [set(map(canonical, part)) for part in (*data.benign, *data.harmful, data.pairs.requests)]
        assert all(sets)
        assert sum(map(len, sets)) == len(set().union(*sets))


def test_a_rerun_repeats_only_what_changed(toy, toy_data, tmp_path, monkeypatch):
    first = cx.Study.run(toy, toy_data, layer=3, folder=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(toy.runner, "forward", None)
        assert cx.Study.run(toy, toy_data, layer=3, folder=tmp_path).to_frame().equals(first.to_frame())
        assert cx.Study.run(toy, toy_data, layer=3, threshold=0.9, folder=tmp_path).heads.threshold == 0.9
    assert (
        len(cx.Study.run(toy, replace(toy_data, pairs=toy_data.pairs[:30]), layer=3, folder=tmp_path).heads.attack)
        == 30
    )
    assert cx.Study.run(toy, toy_data, layer=2, folder=tmp_path).heads.labels.shape == (3, 4)


def test_saved_stages_are_not_used_while_the_model_is_edited(toy, toy_data, tmp_path):
    study = cx.Study.run(toy, toy_data, layer=3, folder=tmp_path)
    with toy.without(study.direction), pytest.raises(cx.NotEnoughData):
        cx.Study.run(toy, toy_data, layer=3, folder=tmp_path)
    assert cx.write_study(study, tmp_path).exists()
