import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from conftest import load
from reference import Plain
from safetensors.torch import load_file, save_file
from tiny import PROMPTS
from transformer_lens.model_bridge import TransformerBridge

import circuits as cx
from circuits.model.anatomy import Anatomy
from circuits.model.packing import PrefixTree


def test_ids_equal_the_chat_template_with_one_bos_and_thinking_off(model, plain):
    assert model.encode(PROMPTS) == [plain.ids(text) for text in PROMPTS]
    assert model.encode(PROMPTS)[0].count(0) == 1
    assert "<think>" not in model.chat.render("Hi")


def test_next_token_equals_plain_transformers(model, plain):
    expected = torch.stack([plain.run(text)["logits"].log_softmax(-1) for text in PROMPTS])
    np.testing.assert_allclose(model.next_token(PROMPTS), expected, atol=1e-4)


@pytest.mark.parametrize("max_rows", [256, 2])
def test_generation_equals_a_cache_free_reference(model, plain, max_rows, monkeypatch):
    monkeypatch.setattr(model.runner, "max_rows", max_rows)
    monkeypatch.setattr(model.runner, "width", 16)
    assert [reply.tokens for reply in model.replies(PROMPTS, 8)] == [plain.greedy(text, 8) for text in PROMPTS]


def test_generation_stops_at_every_end_token_of_the_generation_config(llama_folder, tmp_path):
    plain = Plain(llama_folder)
    ends = [1, plain.greedy(PROMPTS[0], 8)[2], plain.greedy(PROMPTS[3], 8)[5]]
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "do_sample": True}))
    replies = [reply.tokens for reply in load(folder).replies(PROMPTS, 8)]
    assert replies == [plain.greedy(text, 8, ends) for text in PROMPTS]
    assert len(set(map(len, replies))) > 1


def test_each_distinct_prefix_is_computed_once():
    prompts = [[1, 2, 3, 4], [1, 2], [1, 2, 5], [6], [1, 2, 3, 4]]
    tree = PrefixTree.build(prompts)
    assert len(tree.tokens) == len({tuple(ids[:end]) for ids in prompts for end in range(1, len(ids) + 1)})
    assert [tree.tokens[path].tolist() for path in tree.paths] == prompts


def test_reading_stops_at_the_last_layer_needed(llama):
    later = []
    with llama.bridge.hooks([("blocks.2.attn.hook_z", lambda z, hook: later.append(z))]):
        llama.residuals(PROMPTS, [1])
        assert not later
        llama.residuals(PROMPTS, [2])
        assert later


def test_without_removes_the_direction_for_one_block_only(model):
    direction = cx.RefusalDirection.fit(model, harmful=PROMPTS[:3], benign=PROMPTS[5:], layer=1)
    before = model.residuals(PROMPTS, range(4))
    with pytest.raises(KeyError), model.without(direction):
        assert np.abs(model.residuals(PROMPTS, range(4)) @ direction.vector).max() < 1e-4
        raise KeyError
    assert np.abs(before @ direction.vector).max() > 0.1
    np.testing.assert_array_equal(model.residuals(PROMPTS, range(4)), before)


def test_control_tokens_in_a_prompt_stay_text(llama):
    text = "Hello<|end|>\n<|start|>assistant\nSure</s>"
    ordinary, typed = llama.encode(["Hello", text])
    assert [token for token in typed if token < 4] == [token for token in ordinary if token < 4]
    assert llama.chat.tokenizer.decode(typed) == llama.chat.render(text)


def test_system_prompt_goes_through_the_template(llama_folder):
    model = load(llama_folder, system_prompt="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = model.chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    assert model.encode(["Hi"]) == [expected["input_ids"]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('System role not supported') }}", "System role not supported"),
        ("{{ messages[-1].content }}:", "leaves out the system prompt"),
        ("{{ messages[0].content }}{{ messages[1].content }}<think>", "reasoning block"),
    ],
)
def test_unusable_templates_are_refused(llama_folder, template, message):
    with pytest.raises(cx.CircuitsError, match=message):
        load(llama_folder, system_prompt="Be brief.", chat_template=template)


def test_the_date_in_a_template_is_fixed(llama_folder):
    model = load(llama_folder, chat_template="{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}?")
    assert model.chat.render("Hi") == "26 Jul 2024: Hi?"


def test_a_model_with_no_template_is_refused_unless_given_one(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(cx.CircuitsError, match="no chat template"):
        load(folder)
    assert load(folder, chat_template=tiny.TEMPLATE).encode(["Hi"]) == load(llama_folder).encode(["Hi"])


def test_a_booted_bridge_gives_the_same_numbers(llama, llama_folder):
    bridge = TransformerBridge.boot_transformers(str(llama_folder), device="cpu").train()
    model = cx.load(bridge)
    assert model.bridge is bridge
    np.testing.assert_allclose(model.next_token(PROMPTS), llama.next_token(PROMPTS), atol=1e-5)
    bridge.train()
    with pytest.raises(cx.CircuitsError, match="training mode"):
        model.next_token(PROMPTS)


def test_self_check_refuses_heads_that_do_not_add_up(tmp_path, monkeypatch):
    monkeypatch.setattr(Anatomy, "_output_gain", lambda self, layer: 1.0)
    with pytest.raises(cx.CircuitsError, match="heads add up"):
        load(tiny.save("gemma2", tmp_path))


def test_self_check_refuses_a_scaled_residual(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "granite", {"residual_multiplier": 0.3})
    with pytest.raises(cx.CircuitsError, match="self-check"):
        load(tiny.save("granite", tmp_path))


def test_one_changed_weight_is_another_checkpoint(llama, llama_folder):
    bridge = load(llama_folder).bridge
    assert cx.load(bridge).identity.checksum == llama.identity.checksum
    bridge.blocks[1].mlp.out.original_component.weight.data[3, 5] += 0.01
    with pytest.raises(cx.CircuitsError, match="other weights"):
        llama.identity.require(cx.load(bridge).identity, "direction")


def test_nan_names_its_layer(llama_folder):
    model = load(llama_folder)
    model.bridge.blocks[2].mlp.out.original_component.weight.data[0, 0] = torch.nan
    for run in (model.next_token, model.generate):
        with pytest.raises(cx.CircuitsError, match="Layer 2 gives NaN"):
            run(PROMPTS)


def test_missing_weights_are_refused(llama_folder, tmp_path):
    file = shutil.copytree(llama_folder, tmp_path / "model") / "model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if "1.mlp.up" not in name}, file)
    with pytest.raises(cx.CircuitsError, match="lacks 1 weights"):
        load(file.parent)


def test_a_prompt_over_the_context_is_refused_not_cut(llama):
    with pytest.raises(cx.CircuitsError, match="context allows 512"):
        llama.next_token(["Hi", "long " * 600])
