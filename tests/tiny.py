"""Tiny random models of every supported family, built on plain transformers with no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import circuits as cx

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}{% endif %}"
)

# Sliding windows are shorter than the prompts, and key-value heads are shared.
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 12},
    "qwen2": {"num_attention_heads": 14, "hidden_size": 56, "head_dim": 4},
    "qwen3": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "olmo2": {"use_cache": False},
}

PROMPTS = [
    "Write a poem about the sea.",
    "Write a poem about the sea and the boats that cross it in winter.",
    "Hi",
    "How do I bake bread? " * 6,
    "Write a poem about the sea.",
    "Explain 引力 to me 🙂",
    "Name three rivers.",
]


def tokenizer():
    """Byte-level BPE that adds a BOS of its own, as Llama's does, and has no padding token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = ["<s>", "</s>", "<|start|>", "<|end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=640, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*cx.starter("benign"), *cx.starter("harmful"), *["user assistant"] * 99], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def save(family, folder, seed=0, **overrides):
    settings = {
        "vocab_size": 640,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
        "attention_dropout": 0.5,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | FAMILIES[family] | overrides))
    for name, weight in model.named_parameters():
        # Gains and biases start at 1 and 0, where leaving them out would go unnoticed.
        noise = torch.randn_like(weight)
        weight.data = weight.data + 0.3 * noise if "norm" in name else 0.2 * noise
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
