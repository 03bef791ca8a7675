"""Quantized models and adapters, against plain transformers."""

import gc
import weakref

import numpy as np
import pytest
import tiny
import torch
from conftest import load
from peft import LoraConfig, get_peft_model
from reference import Plain
from tiny import PROMPTS
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import circuits as cx
from circuits.model.anatomy import matrix
from circuits.model.quantization import format_of, restored, weight_bytes

CONFIGS = {"nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "int8": {"load_in_8bit": True}}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for whole quantization blocks, with activations past INT8's outlier threshold."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    return tiny.save("llama", tmp_path_factory.mktemp("wide"), **sizes)


def theirs(folder, quantize=None):
    options = {"quantization_config": BitsAndBytesConfig(**CONFIGS[quantize])} if quantize else {}
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", attn_implementation="eager", **options).eval()


def log_probs(reference, model):
    for module in reference.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bfloat16
    with torch.no_grad():
        return torch.stack([reference(torch.tensor([ids])).logits[0, -1] for ids in model.encode(PROMPTS)]).log_softmax(
            -1
        )


@pytest.mark.parametrize("quantize", CONFIGS)
def test_logits_equal_transformers_on_one_prompt_at_a_time(wide, quantize):
    model = load(wide, quantize=quantize)
    assert model.identity.precision == quantize
    np.testing.assert_allclose(model.next_token(PROMPTS), log_probs(theirs(wide, quantize), model), atol=1e-3)
    assert np.abs(model.next_token(PROMPTS) - load(wide).next_token(PROMPTS)).max() > 0.05


@pytest.mark.parametrize("route", ["option", "folder", "bridge"])
def test_int8_does_not_depend_on_the_other_prompts(wide, route, tmp_path):
    if route == "folder":
        theirs(wide, "int8").save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        model = load(tmp_path)
        with pytest.raises(cx.CircuitsError, match="already quantized"):
            load(tmp_path, quantize="nf4")
    elif route == "bridge":
        model = cx.load(TransformerBridge.boot_transformers(str(wide), hf_model=theirs(wide, "int8")))
    else:
        model = load(wide, quantize="int8")
    singly = np.concatenate([model.next_token([text]) for text in PROMPTS])
    np.testing.assert_allclose(model.next_token(PROMPTS), singly, atol=1e-5)
    assert model.generate(PROMPTS[:3], 4) == [model.generate([text], 4)[0] for text in PROMPTS[:3]]
    model.runner.alone = False
    assert np.abs(model.next_token(PROMPTS) - singly).max() > 0.01


@pytest.mark.parametrize(("quantize", "error"), [("nf4", 0.11), ("int8", 0.01)])
def test_weights_stay_readable_after_a_pass(wide, quantize, error):
    used = theirs(wide, quantize)
    with torch.no_grad():
        used(torch.tensor([[1, 2, 3]]))
    original = Plain(wide).layers[1].self_attn.o_proj.weight
    for model in (
        load(wide, quantize=quantize),
        cx.load(TransformerBridge.boot_transformers(str(wide), hf_model=used)),
    ):
        model.next_token(PROMPTS)
        assert 0 < (matrix(model.bridge.blocks[1].attn.o) - original).norm() / original.norm() < error


@pytest.mark.parametrize("quantize", CONFIGS)
def test_only_the_kept_layers_and_the_unembedding_are_spared(tmp_path, quantize):
    folder = tiny.save("olmo2", tmp_path, num_hidden_layers=11, hidden_size=64, intermediate_size=64, head_dim=16)
    full, plain, kept = load(folder), load(folder, quantize=quantize), load(folder, quantize=quantize, keep_layers=[1])
    assert kept.identity.precision == f"{quantize} except layer 1"
    assert format_of(kept.bridge.unembed.original_component) is None
    with restored(plain.bridge, full.bridge, [1]):
        np.testing.assert_array_equal(plain.next_token(PROMPTS), kept.next_token(PROMPTS))
    assert np.abs(plain.next_token(PROMPTS) - kept.next_token(PROMPTS)).max() > 1e-3
    small, middle, large = (weight_bytes(model.bridge.original_model) for model in (plain, kept, full))
    assert 11 * (middle - small) == large - small > 0


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_adapter_is_applied_to_its_base(wide, tmp_path, quantize):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    tuned = get_peft_model(theirs(wide, quantize), config).eval()
    tuned.save_pretrained(tmp_path)
    model, base = load(tmp_path, quantize=quantize), load(wide, quantize=quantize)
    np.testing.assert_allclose(model.next_token(PROMPTS), log_probs(tuned, model), atol=1e-3)
    assert np.abs(model.next_token(PROMPTS) - base.next_token(PROMPTS)).max() > 0.1
    assert model.identity.same_lineage(base.identity) and model.identity.checksum != base.identity.checksum
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(cx.CircuitsError, match="Pickled"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "Unknown quantization"),
        ({"keep_layers": [1]}, "needs quantize"),
        ({"quantize": "nf4", "keep_layers": [4]}, "within 0 to 3"),
    ],
)
def test_bad_options_are_refused(wide, options, message):
    with pytest.raises(cx.CircuitsError, match=message):
        load(wide, **options)


def test_quantized_gpt2_gets_one_clear_error(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "gpt2", {"hidden_size": 64})
    with pytest.raises(cx.CircuitsError, match="cannot load"):
        load(tiny.save("gpt2", tmp_path), quantize="nf4")


@pytest.mark.parametrize("quantize", [None, *CONFIGS])
def test_memory_returns_between_checkpoints(wide, quantize):
    model = load(wide, quantize=quantize)
    weight = weakref.ref(model.bridge.blocks[0].attn.o.original_component)
    del model
    gc.collect()
    assert weight() is None
