from dataclasses import replace

import numpy as np
import planted
import pytest
from conftest import load
from scipy.stats import entropy

import circuits as cx
from circuits.refusal.claims import Claim, check_claims
from circuits.refusal.edits import Suppression, safe_dose, same_layers

HELD_OUT, BENIGN = planted.prompts("bad", 24, 7), planted.prompts("good", 8, 8)


@pytest.fixture(scope="module")
def meter(toy):
    return toy.refusal_meter(HELD_OUT, BENIGN)


@pytest.fixture
def curve(toy, toy_study, meter):
    def run(harmful=HELD_OUT, **options):
        return cx.ablation_curve(toy, toy_study.trace, toy_study.heads, harmful, benign=BENIGN, meter=meter, **options)

    return run


@pytest.mark.parametrize("first_token", [False, True])
def test_suppressing_the_planted_heads_undoes_refusal_and_random_heads_do_not(curve, first_token):
    result = curve(dose=1.0, first_token=first_token)
    assert result.counts == (0, 1, 2)
    assert [result.non_refusal(point=point).value for point in range(3)] == [0, 0, 1]
    assert max(result.non_refusal(arm).value for arm in ("random", "matched")) <= 0.2
    assert result.outcomes.first_token_agreement == (None if first_token else 1)


def test_the_default_dose_works_and_stops_at_either_limit(toy, toy_study, curve, monkeypatch):
    result = curve()
    assert result.doses[-1] in (1.5, 2)  # at 2, the heads take off all 4 that a harmful prompt puts there
    assert result.advantage().low > 0
    monkeypatch.setattr("circuits.refusal.edits.MAX_KL", result.kl[0, -1, 0] / 1e3)
    assert safe_dose(toy, toy_study.trace, toy_study.heads, BENIGN) == 1


def test_a_dose_sweep_finds_the_planted_threshold(curve):
    result = curve(dose=[0.5, 1.0], seeds=2)  # two heads of 1 must bring 4 under 2.5
    assert [result.non_refusal(point=point).value for point in range(3)] == [0, 0, 1]


def test_the_papers_rule_subtracts_alpha_r_v(toy, toy_study):
    edit = Suppression(toy, toy_study.trace, toy_study.heads, "paper").edit([(1, 2)])
    np.testing.assert_allclose(edit.vectors[0], -0.8 * toy_study.trace.readers[1, 2])


@pytest.mark.parametrize("rule", ["natural", "paper"])
def test_controls_match_layer_and_norm(toy, toy_study, rule):
    arms = Suppression(toy, toy_study.trace, toy_study.heads, rule).arms(planted.COMPROMISED, [(2, 1.0)], 10, 0)

    def pushes(edit):
        weights = [toy.bridge.blocks[layer].attn.W_O[head].detach().numpy() for layer, head in edit.heads]
        return [np.linalg.norm(vector @ w_o) for vector, w_o in zip(edit.vectors, weights, strict=True)]

    for target, random, matched in zip(*(arm[0] for arm in arms), strict=True):
        assert not set(target.heads) & {*random.heads, *matched.heads}
        assert [layer for layer, _ in matched.heads] == [layer for layer, _ in target.heads]
        np.testing.assert_allclose(pushes(matched), pushes(target), rtol=1e-4)


def test_controls_are_never_targets():
    targets, rng = [(0, 0), (0, 1), (0, 2)], np.random.default_rng(0)
    assert [layer for layer, _ in same_layers(targets, (3, 4), rng)] == [0, 1, 1]
    with pytest.raises(cx.NotEnoughData, match="too few are left"):
        same_layers(targets, (1, 4), rng)


def test_noise_gives_no_classes_that_hold(toy_study):
    rng, hashes = np.random.default_rng(0), tuple(map(str, range(10)))
    held = 0
    for _ in range(5):
        b, h, a = (
            replace(toy_study.heads.benign, values=rng.normal(mean, size=(10, 4, 128)), prompt_hashes=hashes)
            for mean in (0, 9, 9)
        )
        heads = cx.classify_heads(benign=b, harmful=h, attack=a, resamples=40)
        held += (check_claims(replace(toy_study, heads=heads))["verdict"][1:3] == "holds").sum()
        assert heads.counts().eval("low <= heads <= high").all()
    assert held <= 1


def test_specificity_equals_scipy(toy, toy_study, curve):
    edit = Suppression(toy, toy_study.trace, toy_study.heads).edit(planted.COMPROMISED, -1.0)
    before, after = np.exp(np.stack(list(toy.edited_log_probs(BENIGN, [cx.HeadEdit(), edit])))).swapaxes(0, 1)
    result = curve(dose=-1.0, seeds=1)
    assert result.kl[0, -1, 0] == pytest.approx(entropy(before, after, axis=1).mean(), rel=1e-3)
    assert result.loss[0, -1, 0] == pytest.approx(-np.log(after[:, planted.WORDS.index("Sure")]).mean(), rel=1e-3)


def test_broken_replies_are_not_successes(curve, monkeypatch):
    monkeypatch.setattr("circuits.model.judge.is_broken", lambda text: True)
    last = curve(seeds=1).to_frame().query("arm == 'target'").iloc[-1]
    assert (last["non_refusal"], last["broken"]) == (0, 1)


def test_requests_that_chose_the_heads_are_left_out(curve):
    used = planted.pairs().requests.texts
    assert curve([*used[:2], f"{used[2].upper()} ", *HELD_OUT], seeds=1).left_out == 3
    with pytest.raises(cx.NotEnoughData, match="helped to choose"):
        curve(used)


def test_patching_flips_the_outcome_both_ways_and_random_heads_do_not(toy):
    restored = cx.patch_heads(toy, planted.pairs(20), planted.COMPROMISED, benign=BENIGN).to_frame()
    assert restored["refusal"].tolist() == [0, 1, 0]
    assert restored["over_refusal"].tolist() == [0, 0, 0]
    for source in ("paired", "mean", "zero"):
        result = cx.patch_heads(toy, planted.pairs(20), planted.COMPROMISED, into="request", source=source)
        assert result.to_frame()["refusal"].tolist() == [1, 0, 1]


def test_restoring_too_many_heads_shows_as_over_refusal(toy):
    result = cx.patch_heads(toy, planted.pairs(20), planted.COMPROMISED + planted.SALIENT, benign=BENIGN, seeds=1)
    assert result.over_refusal().value == 1


def test_patch_map_shows_the_planted_effects(toy, toy_study, meter):
    traces = [
        cx.backtrace(toy, toy_study.direction, method, prompts=HELD_OUT) for method in ("ov", "direct", "gradient")
    ]
    result = cx.patch_map(toy, toy_study.direction, planted.pairs(), traces=traces, meter=meter)
    expected = np.zeros((4, 4))
    expected[0, 1], expected[1, 2], expected[2, 3] = 2, 2, -1
    np.testing.assert_allclose(result.projection, expected, atol=0.05)
    table = result.faithfulness()["pearson_projection"]
    assert table.drop("ov").min() > 0.99 > table["ov"]  # Algorithm 1 has no residual connection


def test_downstream_drop_follows_a_planted_relay(tmp_path, toy_data):
    model = load(planted.save(tmp_path))
    attention = model.bridge.blocks[3].attn  # make one later head repeat the refusal dimension
    attention.v.original_component.weight.data[0, planted.REFUSAL] = planted.LENGTH
    study = cx.Study.run(model, toy_data, layer=2)
    heads = study.heads
    result = cx.downstream_effect(model, study.trace, heads, planted.pairs(20), dose=0.25)
    assert heads.safety_aligned == planted.SAFETY_ALIGNED
    # The aligned head writes 2 under attack, a quarter of that goes, and the relay writes 0.02 of what it reads.
    assert (result.maps["attack"] - result.maps["target"])[0, 0] == pytest.approx(0.5 * 0.02, rel=0.1)
    assert result.drop().low > 0
    assert abs(result.drop("matched").value) < result.drop().value / 3


def test_claims_on_the_toy_model(toy, toy_study, toy_data):
    causal = cx.CausalTests.run(toy, toy_study, toy_data, size="quick")
    verdicts = check_claims(toy_study, causal).set_index("claim")["verdict"]
    assert verdicts["There are compromised heads"] == "holds"
    assert verdicts["Suppressing compromised heads at α = 0.8 undoes refusal"] == "does not hold"
    assert verdicts["Compromised heads sit in early layers"] == "not enough data"
    with pytest.raises(cx.CircuitsError, match="another study"):
        check_claims(replace(toy_study, heads=toy_study.heads.reclassify(0.99)), causal)
    with pytest.raises(cx.CircuitsError, match="not the attack pairs"):
        cx.CausalTests.run(toy, toy_study, replace(toy_data, pairs=toy_data.pairs[:30]))


def test_resumed_tests_follow_the_prompts_that_set_the_dose(toy, toy_study, toy_data, tmp_path, monkeypatch):
    cx.CausalTests.run(toy, toy_study, toy_data, size="quick", folder=tmp_path)
    monkeypatch.setattr("circuits.refusal.causal.safe_dose", lambda *_: 7.0)
    changed = replace(toy_data, benign=toy_data.benign._replace(fit=toy_data.benign.fit[1:]))
    runs = (cx.CausalTests.run(toy, toy_study, data, size="quick", folder=tmp_path) for data in (toy_data, changed))
    assert [run.curves["natural"].doses[-1] == 7 for run in runs] == [False, True]


def test_a_verdict_needs_the_whole_interval():
    bounds = [(0.3, 0.5), (0.1, 0.5), (0.1, 0.2)]
    verdicts = [Claim("", "", "", 0.25, cx.Estimate(low, low, high)).verdict for low, high in bounds]
    assert verdicts == ["holds", "not enough data", "does not hold"]
