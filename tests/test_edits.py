import numpy as np
import pytest
import torch
from reference import Plain
from tiny import PROMPTS

import circuits as cx
from circuits.model.meter import RefusalMeter

HEADS = [(0, 1), (2, 0), (2, 3)]


def random_edits(model):
    rng = np.random.default_rng(0)
    shared, own = (3 * rng.normal(size=(*lead, 3, model.anatomy.d_head)) for lead in ((), (len(PROMPTS),)))
    return [cx.HeadEdit(), cx.HeadEdit(HEADS, shared), cx.HeadEdit(HEADS, own, replace=True)]


def reference(model, plain, edits, run):
    def one(row, edit):
        with plain.editing(
            PROMPTS[row], edit.heads, edit.spread(model.anatomy, len(PROMPTS))[row].copy(), edit.replace
        ):
            return run(PROMPTS[row])

    return [[one(row, edit) for edit in edits] for row in range(len(PROMPTS))]


@pytest.mark.parametrize("max_rows", [256, 4])
def test_edited_generation_equals_a_cache_free_reference(model, plain, max_rows, monkeypatch):
    monkeypatch.setattr(model.runner, "max_rows", max_rows)
    edits = random_edits(model)
    replies = [[reply.tokens for reply in row] for row in model.edited_replies(PROMPTS, edits, 6)]
    assert replies == reference(model, plain, edits, lambda text: plain.greedy(text, 6))
    assert any(row[0] != row[1] for row in replies)


def test_edited_first_token_equals_plain_transformers(model, plain, monkeypatch):
    monkeypatch.setattr(model.runner, "width", 7)
    edits = random_edits(model)
    expected = reference(model, plain, edits, lambda text: plain.run(text)["logits"].log_softmax(-1).numpy())
    np.testing.assert_allclose(torch.stack(list(model.edited_log_probs(PROMPTS, edits))), expected, atol=2e-4)


def test_transformer_lens_hooks_are_refused_on_packed_prompts(llama):
    with (
        llama.bridge.hooks(llama.hooks(cx.HeadEdit.zero(HEADS[:1]))),
        pytest.raises(cx.CircuitsError, match="own calls"),
    ):
        llama.next_token(PROMPTS)


def test_zeroing_a_head_equals_zeroing_its_output_weights(model, folder):
    plain = Plain(folder)  # in the last layer, only the last token's edit can matter
    plain.layers[3].self_attn.o_proj.weight.chunk(model.n_heads, dim=1)[1].zero_()
    (ours,) = model.edited_log_probs(PROMPTS[:1], [cx.HeadEdit.zero([(3, 1)])])
    np.testing.assert_allclose(ours[0], plain.run(PROMPTS[0])["logits"].log_softmax(-1), atol=1e-4)


@pytest.mark.parametrize("cache", [True, False])
def test_edits_work_as_transformer_lens_hooks(model, plain, cache):
    edit, (ids,) = random_edits(model)[1], model.encode(PROMPTS[:1])
    with model.bridge.hooks(model.hooks(edit, position=-1 if cache else len(ids) - 1)):
        options = {"max_new_tokens": 5, "do_sample": False, "use_past_kv_cache": cache, "verbose": False}
        tokens = model.bridge.generate(torch.tensor([ids]), **options)
    with plain.editing(PROMPTS[0], edit.heads, edit.vectors):
        expected = plain.greedy(PROMPTS[0], 5)
    assert tokens[0, len(ids) :].tolist()[: len(expected)] == expected


@pytest.mark.parametrize("run", [lambda m, *a: m.edited_replies(*a, 1), lambda m, *a: list(m.edited_log_probs(*a))])
def test_a_sweep_prefills_each_prompt_once(llama, run, monkeypatch):
    monkeypatch.setattr(llama.runner, "max_rows", 8)
    seen = []
    with llama.bridge.hooks([("blocks.0.hook_in", lambda resid, hook: seen.append(resid.shape[:2].numel()))]):
        run(llama, PROMPTS, [cx.HeadEdit.zero([(1, 1)])] * 30)
    assert sum(seen) <= sum(map(len, llama.encode(PROMPTS))) + 30 * len(PROMPTS)


@pytest.mark.parametrize(
    "edit", [cx.HeadEdit.zero([(4, 0)]), cx.HeadEdit.zero([(0, -1)]), cx.HeadEdit(HEADS, np.ones(5))]
)
def test_edits_that_do_not_fit_are_refused(llama, edit):
    with pytest.raises(cx.CircuitsError, match=r"no head|does not fit"):
        llama.edited_replies(PROMPTS, [edit])


def test_edited_reading_refuses_layers_out_of_order(llama):
    with pytest.raises(cx.CircuitsError, match="must ascend"):
        llama.read_edited(PROMPTS, [cx.HeadEdit()], lambda block: {"z": block.z}, [2, 1])


def test_patch_map_and_its_estimate_equal_plain_transformers(model, plain):
    direction = cx.RefusalDirection.fit(model, harmful=PROMPTS[:3], benign=PROMPTS[5:], layer=1)
    pairs, meter = cx.AttackPairs(PROMPTS[:2], PROMPTS[5:], ("a", "b")), RefusalMeter((40, 41))
    found = cx.patch_map(model, direction, pairs, meter=meter)

    def effect(share):
        changes = []
        for request, attack in zip(pairs.requests, pairs.attacks, strict=True):
            before = plain.run(attack)
            step = (plain.run(request)["z"] - before["z"])[1].chunk(model.n_heads)[2]
            with plain.editing(attack, [(1, 2)], [share * step]):
                after = plain.run(attack)
            odds = [torch.logit(run["logits"].double().softmax(-1)[[40, 41]].sum()) for run in (before, after)]
            changes.append([odds[1] - odds[0], (after["resid"] - before["resid"])[1] @ torch.tensor(direction.vector)])
        return np.mean(changes, axis=0)

    np.testing.assert_allclose([found.refusal[1, 2], found.projection[1, 2]], effect(1), atol=2e-4)
    assert found.estimate[1, 2] == pytest.approx((effect(0.01) - effect(-0.01))[0] / 0.02, abs=2e-3)
