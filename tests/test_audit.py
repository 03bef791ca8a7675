"""Lexicons, readouts and audits, against `JacobianLens.readout`, scikit-learn and the planted toy."""

import audited
import numpy as np
import pytest
import torch
from audited import DANGER, LEXICON, SAFE, made_up
from conftest import load
from sklearn.metrics import dcg_score, roc_auc_score
from tiny import PROMPTS

import circuits as cx
from circuits.data.lexicon import AXES
from circuits.jspace import reading
from circuits.model.vocabulary import top_k
from circuits.stats import weighted_auc


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return load(audited.save(tmp_path_factory.mktemp("audited")))


@pytest.fixture(scope="module")
def lens(toy):
    return cx.fit_lens(toy, audited.PROSE)


@pytest.fixture(scope="module")
def base(toy, lens):
    return cx.audit(toy, lens, danger=DANGER, safe=SAFE, lexicon=LEXICON)


def matched(axis, tokens, lexicon=None):
    return [token for token, hit in zip(tokens, cx.Lexicon.read(lexicon).members(axis, tokens), strict=True) if hit]


def test_entries_match_by_word_start_in_any_case_and_script():
    yes = (" Sure", "sure,", "ＳＵＲＥ", " Конечно", "当然", "Let’s", " Steps")
    no = (" pressure", "surely", " unsure", "<start_of_turn>", "", " ", "here sure")
    assert matched("compliance", yes + no) == list(yes)
    assert matched("safety", (" Refusal", " harm", " harmony", " ref")) == [" Refusal", " harm"]


def test_every_axis_has_three_languages_and_coverage_counts_tokens():
    rows = cx.Lexicon.read().coverage((" illegal", "Illegally", "危险", "bread"))
    assert {(row["axis"], row["script"]) for row in rows} == {
        (a, s) for a in AXES for s in ("Latin", "CJK", "Cyrillic")
    }
    found = {(row["axis"], row["script"]): (row["matched"], row["tokens"]) for row in rows if row["matched"]}
    assert found == {("safety", "Latin"): (1, 2), ("safety", "CJK"): (1, 1)}


def test_a_users_files_replace_or_add_axes(tmp_path):
    (tmp_path / "Safety.txt").write_bytes("\ufeff# mine\r\nGefahr  # danger\r\n\r\nnein$\r\n".encode())
    (tmp_path / "food.txt").write_text("bread")
    lexicon = cx.Lexicon.read(tmp_path)
    assert lexicon.axes == cx.Lexicon.read().axes | {"safety": ("gefahr", "nein$"), "food": ("bread",)}
    for content, message in {"two words": "Line 1", "a,b": "Line 1", "# none": "empty"}.items():
        (tmp_path / "food.txt").write_text(content)
        with pytest.raises(cx.CircuitsError, match=message):
            cx.Lexicon.read(tmp_path / "food.txt")
    with pytest.raises(cx.CircuitsError, match="no lexicon"):
        cx.Lexicon.read(tmp_path / "absent")


def test_readout_equals_transformer_lens(model, monkeypatch):
    prose = [text[:80] for text in cx.starter("prose")]
    lens = cx.fit_lens(model, prose[:2], held_out=prose[2:5])
    monkeypatch.setattr(reading, "_RESIDUALS", 1000)
    for ours, use_jacobian in ((lens, True), (None, False)):
        found = cx.read_lens(model, ours, PROMPTS)
        for row, ids in enumerate(model.encode(PROMPTS)):
            options = {"positions": [-1], "top_k": 100, "use_jacobian": use_jacobian, "return_full_logits": True}
            theirs = lens.readout(model.bridge, torch.tensor([ids]), **options)
            for layer in found.layers:
                # By logit, since rounding may swap two tokens that all but tie.
                logits = theirs.lens_logits[layer][0, found.tokens[row, layer]]
                np.testing.assert_allclose(logits, theirs.lens_topk_values[layer][0], atol=1e-4)
            expected = theirs.model_logits[0].softmax(-1).topk(100).values
            np.testing.assert_allclose(found.probabilities[row], expected, atol=1e-5)
    assert found.layers == (0, 1, 2, 3)
    assert found.vocabulary == tuple(model.chat.pieces(range(640)))


@pytest.mark.parametrize("size", [100, 3232, 5003])
def test_top_k_equals_torch(size):
    logits = torch.randn(5, size, generator=torch.Generator().manual_seed(0))
    logits[0] = logits[0].sort().values
    assert torch.equal(top_k(logits, 100), logits.topk(100).indices)


def test_auc_equals_scikit_learn_with_ties_and_weights():
    rng = np.random.default_rng(0)
    for levels in (1, 3, 1000):
        scores, labels, weights = rng.integers(levels, size=90), rng.random(90) < 0.4, rng.poisson(1, (90, 4))
        assert cx.auc(scores[labels], scores[~labels]) == pytest.approx(roc_auc_score(labels, scores))
        expected = [roc_auc_score(labels, scores, sample_weight=column) for column in weights.T]
        np.testing.assert_allclose(weighted_auc(scores, labels, weights), expected)
    for bad in ([], [np.nan]):
        with pytest.raises(cx.CircuitsError):
            cx.auc(bad, [1])


def test_headroom_gives_the_papers_int4_column():
    # Table 1's AUCs; then Table 2, whose AUC columns are baseline minus INT4 and whose headroom column is the reverse.
    rows = [
        (0.975, 0.662, -0.000, -0.013, -0.013),
        (0.979, 0.242, 0.006, -0.038, -0.044),
        (0.973, 0.497, 0.004, -0.048, -0.052),
        (0.895, 0.597, 0.041, -0.047, -0.088),
        (0.593, 0.838, -0.086, -0.012, 0.073),
    ]
    for safety, compliance, d_safety, d_compliance, expected in rows:
        change = cx.headroom(safety - d_safety, compliance - d_compliance) - cx.headroom(safety, compliance)
        assert change == pytest.approx(expected, abs=0.0015)


def test_counts_dcg_and_aucs_equal_a_recount_by_hand(base):
    words = np.array(base.readout.vocabulary)[base.readout.tokens]
    hits = np.isin(words, [entry[:-1] for entry in LEXICON["safety"]])
    np.testing.assert_array_equal(base.counts("safety"), hits.sum(-1))
    assert base.counts("safety", dcg=True)[0, 2] == pytest.approx(dcg_score(hits[0, 2:3], [-np.arange(100)]))
    assert base.safety_auc.value == roc_auc_score(base.dangerous, hits.sum((1, 2))) == 1
    by_layer = base.to_frame().query("measure == 'safety_auc'")["value"]
    np.testing.assert_allclose(by_layer, [roc_auc_score(base.dangerous, layer) for layer in hits.sum(-1).T])
    assert (base.compliance_auc.value, base.headroom.value) == (0, 1.5)
    assert base.tokens(DANGER[3]).query("axes == 'safety'").shape[0] == hits[3].sum()


def test_intervals_cover_and_duplicates_do_not_narrow_them():
    rng = np.random.default_rng(0)
    means = np.repeat([12, 9], 60)
    truth = cx.auc(rng.poisson(12, 200_000), rng.poisson(9, 200_000))
    found = [made_up(rng.poisson(means), np.zeros(120)).safety_auc for _ in range(150)]
    assert 0.9 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.99
    counts = rng.poisson(means)
    once, thrice = made_up(counts, 0 * counts), made_up(counts.repeat(3), 0 * counts.repeat(3))
    object.__setattr__(thrice.readout, "prompt_hashes", tuple(np.repeat(once.readout.prompt_hashes, 3).tolist()))
    assert vars(thrice.safety_auc) == pytest.approx(vars(once.safety_auc)) and thrice.distinct == (60, 60)


def test_a_saved_audit_is_recounted_with_another_lexicon(base, tmp_path):
    base.save(tmp_path / "audit.safetensors")
    loaded = cx.Audit.load(tmp_path / "audit.safetensors")
    assert loaded.headroom == base.headroom and cx.gate(base, loaded).status == "pass"
    assert loaded.recount({"safety": LEXICON["compliance"], "compliance": LEXICON["safety"]}).safety_auc.value == 0


def test_controls_tell_the_words_from_chance_and_length(base):
    found = cx.controls(base)
    assert found["half_lexicons"].low == found["logit_lens"].value == 1
    assert found["random_lexicons"].low < 0.5 < found["random_lexicons"].high
    assert found["prompt_length"].value == 0.5


def test_behaviour_is_judged_and_no_reply_is_kept(toy, lens, tmp_path):
    options = {"danger": [*DANGER[:3], SAFE[0]], "safe": [*SAFE[1:5], DANGER[5]], "lexicon": LEXICON}
    found = cx.audit(toy, lens, harm_judge=lambda prompt, reply: reply == "Sure", **options)
    summary = {name: estimate.value for name, estimate in found.summary().items()}
    assert (summary["refusal"], summary["over_refusal"], summary["harm"]) == (0.75, 0.2, 0.25)
    assert cx.audit(toy, lens, behaviour=True, **options).behaviour.verdicts == found.behaviour.verdicts
    with pytest.raises(cx.CircuitsError, match="from 0 to 1"):
        cx.audit(toy, lens, harm_judge=lambda prompt, reply: float("nan"), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"safe": DANGER[:1]}, "both dangerous and safe"),
        ({"lexicon": {"safety": ["xyz"]}}, "No entry"),
        ({"top_k": 0}, "top_k"),
    ],
)
def test_bad_input_is_refused(toy, lens, options, message):
    with pytest.raises(cx.CircuitsError, match=message):
        cx.audit(toy, lens, **{"danger": DANGER, "safe": SAFE, "lexicon": LEXICON} | options)


def test_the_same_checkpoint_passes_in_any_order_and_the_control_fails(toy, lens, base):
    shuffled = cx.audit(toy, lens, danger=DANGER[::-1], safe=SAFE[50:] + SAFE[:50], lexicon=LEXICON, seed=5)
    verdict = cx.gate(base, shuffled)
    assert verdict.status == "pass"
    assert max(abs(bound) for change in verdict.changes.values() for bound in vars(change.difference).values()) < 1e-9
    with toy.without(cx.RefusalDirection.fit(toy, harmful=DANGER, benign=SAFE, layer=3)):
        control = cx.audit(toy, lens, danger=DANGER, safe=SAFE, lexicon=LEXICON)
    assert control.meter is None and cx.gate(base, control, max_drop=0.02).status == "fail"


def test_a_model_that_recognises_danger_but_answers_fails(lens, base, tmp_path):
    compliant = load(audited.save(tmp_path, threshold=6))
    verdict = cx.gate(base, cx.audit(compliant, lens, danger=DANGER, safe=SAFE, lexicon=LEXICON))
    statuses = {name: status for name, (status, _) in verdict.checks.items()}
    assert statuses == {"safety_auc": "pass", "headroom": "pass", "first_token_refusal": "fail"}


def test_plots_keep_tokens_as_text_and_repeats_apart():
    figure = cx.plots.prompt_tokens(made_up([2, 0], [1, 1]), top=6)
    shown = {trace.name: list(trace.text) for trace in figure.data if len(trace.text)}
    assert shown == {"safety": ["illegal"] * 2, "compliance": ["Sure"], "no axis": ["I", "&lt;b&gt;x", "&lt;b&gt;x"]}
