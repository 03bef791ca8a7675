from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from conftest import load
from tiny import PROMPTS

import circuits as cx

HARMFUL, BENIGN = PROMPTS[:3], PROMPTS[5:]


def assert_close(ours, theirs, tolerance=1e-4):
    """Relative to each layer's largest value, since the ov trace changes scale from layer to layer."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    assert (np.abs(ours - theirs) <= tolerance * np.abs(theirs).max(axis=-1, keepdims=True)).all()


@pytest.fixture
def direction(model):
    return cx.RefusalDirection.fit(model, harmful=HARMFUL, benign=BENIGN, layer=2)


def test_direction_is_the_unit_difference_of_means(direction, plain):
    harmful, benign = (torch.stack([plain.run(t)["resid"][2] for t in texts]).mean(0) for texts in (HARMFUL, BENIGN))
    assert_close(direction.vector, (harmful - benign) / (harmful - benign).norm())


@pytest.mark.parametrize("method", ["ov", "direct", "gradient"])
def test_scores_equal_plain_transformers(model, plain, direction, method):
    vector = torch.tensor(direction.vector)
    directions = {
        "ov": lambda: plain.ov_directions(vector, 2),
        "direct": lambda: [vector] * 3,
        "gradient": lambda: plain.gradient_directions(PROMPTS, vector, 2),
    }[method]()
    scores = cx.score_heads(model, cx.backtrace(model, direction, method, prompts=PROMPTS), PROMPTS)
    assert_close(scores.values, torch.stack([plain.head_scores(text, directions) for text in PROMPTS]))


def test_component_scores_equal_plain_transformers(model, plain, direction):
    vector = torch.tensor(direction.vector)
    scores = cx.score_components(model, direction, PROMPTS)
    assert_close(scores.heads, torch.stack([plain.head_scores(text, [vector] * 4) for text in PROMPTS]))
    assert_close(scores.mlps, torch.stack([plain.run(text)["mlp"] @ vector for text in PROMPTS]))


def test_scores_do_not_depend_on_batch_or_order(model, direction, monkeypatch):
    trace = cx.backtrace(model, direction)
    together = cx.score_heads(model, trace, PROMPTS).values
    np.testing.assert_array_equal(cx.score_heads(model, trace, PROMPTS[::-1]).values[::-1], together)
    assert_close(np.concatenate([cx.score_heads(model, trace, [text]).values for text in PROMPTS]), together)
    monkeypatch.setattr(model.runner, "width", 5)
    assert_close(cx.score_heads(model, trace, PROMPTS).values, together)


def test_a_trace_too_small_for_float32_keeps_its_scores(llama):
    trace = cx.backtrace(llama, cx.RefusalDirection.fit(llama, harmful=HARMFUL, benign=BENIGN, layer=2))
    small = cx.score_heads(llama, replace(trace, readers=trace.readers * 1e-60), PROMPTS)
    assert_close(small.values * 1e60, cx.score_heads(llama, trace, PROMPTS).values)


def test_gradient_trace_works_under_inference_mode(llama):
    direction = cx.RefusalDirection.fit(llama, harmful=HARMFUL, benign=BENIGN, layer=2)
    with torch.inference_mode():
        inside = cx.backtrace(llama, direction, "gradient", prompts=PROMPTS)
    assert_close(inside.directions, cx.backtrace(llama, direction, "gradient", prompts=PROMPTS).directions)
    assert all(weight.grad is None for weight in llama.bridge.original_model.parameters())


def test_a_direction_is_refused_on_other_weights_or_another_template(llama, llama_folder, tmp_path):
    direction = cx.RefusalDirection.fit(llama, harmful=HARMFUL, benign=BENIGN, layer=1)
    with pytest.raises(cx.CircuitsError, match="other weights"):
        cx.backtrace(load(tiny.save("llama", tmp_path / "other", seed=1)), direction)
    with pytest.raises(cx.CircuitsError, match="template or system prompt"):
        cx.backtrace(load(llama_folder, system_prompt="Be brief."), direction)
    assert cx.backtrace(cx.load(tiny.save("llama", tmp_path / "copy"), dtype="bfloat16"), direction).layer == 1


@pytest.mark.parametrize("layer", [-1, 4])
def test_a_layer_outside_the_model_is_refused(llama, layer):
    with pytest.raises(cx.CircuitsError, match="within 0 to 3"):
        cx.RefusalDirection.fit(llama, harmful=HARMFUL, benign=BENIGN, layer=layer)
