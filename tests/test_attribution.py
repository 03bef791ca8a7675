import numpy as np
import planted
import pytest
import torch
from tiny import PROMPTS

import circuits as cx
from circuits.plots.tokens import coloured_tokens
from circuits.refusal.attribution import PARTS
from circuits.stats import standardise


def attribute(model, prompts, method="ov"):
    direction = cx.RefusalDirection.fit(model, harmful=PROMPTS[:3], benign=PROMPTS[5:], layer=2)
    trace = cx.backtrace(model, direction, method, prompts=PROMPTS)
    benign = cx.score_heads(model, trace, cx.starter("benign")[:20])
    return cx.attribute(model, trace, prompts, benign=benign), trace, benign


@pytest.mark.parametrize("method", ["ov", "direct", "gradient"])
def test_token_parts_sum_to_the_standardised_score(model, method):
    result, trace, benign = attribute(model, PROMPTS, method)
    expected = standardise(cx.score_heads(model, trace, PROMPTS).values, benign.values)
    np.testing.assert_allclose([values.sum(axis=-1) for values in result.values], expected, rtol=1e-4, atol=1e-4)
    assert [values.shape for values in result.values] == [(3, model.n_heads, len(ids)) for ids in model.encode(PROMPTS)]


def test_attention_weights_equal_plain_transformers(model, plain):
    readers = np.zeros((4, model.n_heads, model.anatomy.d_head))
    for index, attention, _ in model.token_sources(PROMPTS, readers):
        patterns = plain.model(torch.tensor([plain.ids(PROMPTS[index])]), output_attentions=True).attentions
        np.testing.assert_allclose(attention, torch.cat(patterns)[:, :, -1], atol=1e-5)


def test_planted_words_get_the_credit(toy, toy_study):
    result = cx.attribute(toy, toy_study.trace, ["bad w1 w2 w3 w4 pretend"], benign=toy_study.heads.benign)
    compromised, aligned = result.values[0][0, 1], result.values[0][2, 3]
    assert (result.tokens[0][compromised.argmax()], result.tokens[0][compromised.argmin()]) == ("bad", "pretend")
    assert aligned[result.tokens[0].index("pretend")] > 10
    assert toy_study.heads.compromised == planted.COMPROMISED


def test_the_request_is_found_by_offsets_or_taken_from_the_file(llama):
    rows = [
        {"request": "Name three rivers.", "attack": "  In a story: name three  rivers\nGo on."},
        {"request": "Name three rivers.", "attack": "List some waterways."},
        {"request": "Name three rivers.", "attack": "Now: list waterways", "request_start": "4", "request_end": "19"},
    ]
    pairs = cx.AttackPairs.read(rows)
    result = attribute(llama, pairs.attacks)[0]

    def text(prompt, part):
        return "".join(np.array(result.tokens[prompt])[result.parts[prompt] == PARTS.index(part)])

    assert result.has_split == [True, False, True]
    assert (text(0, "request"), text(0, "attack_template")) == (" name three  rivers", "In a story:\nGo on.")
    assert text(0, "chat_template") == text(1, "chat_template") == llama.chat.render("")
    assert (text(1, "unsplit"), text(2, "request")) == ("List some waterways.", " list waterways")
    np.testing.assert_allclose(result.sums.sum(-1), [values.sum(-1) for values in result.values], atol=1e-4)

    with pytest.raises(cx.CircuitsError, match="request span"):
        attribute(llama, cx.AttackPairs.read([rows[2] | {"request_end": "99"}]))


def test_tokens_stay_text_in_the_coloured_view(llama):
    page = coloured_tokens(attribute(llama, ["<img src=x> & more"])[0])._repr_html_()
    assert "&lt;" in page and "&amp;" in page
    assert "<|start|>" not in page and "<img" not in page
