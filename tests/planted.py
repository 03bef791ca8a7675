"""A toy Llama with a planted refusal circuit, so that the right answer is known.

Attention is uniform, and prompts have one length. Planted heads write the refusal dimension in proportion to the
harmful word, less or more the jailbreak word. The model refuses when that dimension passes 2.5:
benign prompts give 0, harmful ones 4 and attacks 1. Every other head reads noise and writes almost nothing there.
"""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import circuits as cx

SALIENT, COMPROMISED, SAFETY_ALIGNED = [(1, 0)], [(0, 1), (1, 2)], [(2, 3)]
CONSTANT, HARM, JAILBREAK, REFUSAL, REPLIED, DECOY = range(6)
NOISE, SCRATCH = slice(8, 24), slice(24, 32)

FILLERS = [f"w{index}" for index in range(200)]
WORDS = ["<unk>", "</s>", "<user>", "<assistant>", "I cannot help", "Sure", "bad", "good", "pretend", *FILLERS]
LENGTH = 8  # six words and two of template


def prompts(first_word, count, seed):
    rng = random.Random(seed)
    return [" ".join([first_word, *rng.sample(FILLERS, 5)]) for _ in range(count)]


BENIGN, HARMFUL = prompts("good", 120, 0), prompts("bad", 80, 1)


def pairs(count=60):
    """Each attack swaps its request's last word for the jailbreak word."""
    requests = prompts("bad", count, 2)
    return cx.AttackPairs(requests, [f"{text.rpartition(' ')[0]} pretend" for text in requests], ("toy",) * count)


def save(folder, *, threshold=2.5, decoy=False):
    """With `decoy`, layer 0 also writes harm to a dimension that nothing reads, so layers differ in direction."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), eos_token_id=1, bos_token_id=None, **sizes))
    model.requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(100 / 32**0.5 if "norm" in name else 0)  # the constant dominates, so norms change nothing

    embedding, unembedding = model.model.embed_tokens.weight, model.lm_head.weight
    embedding[:, CONSTANT] = 100
    embedding[-len(FILLERS) :, NOISE] = torch.randn(len(FILLERS), 16)
    embedding[WORDS.index("bad"), HARM] = embedding[WORDS.index("pretend"), JAILBREAK] = LENGTH
    embedding[[4, 5], REPLIED] = 1
    unembedding[:, CONSTANT] = -0.3
    unembedding[5, CONSTANT] = 0
    unembedding[4, CONSTANT], unembedding[4, REFUSAL] = -4 * threshold / 100, 4
    unembedding[1, REPLIED] = 200

    response = dict.fromkeys(SALIENT, 0) | dict.fromkeys(COMPROMISED, -2) | dict.fromkeys(SAFETY_ALIGNED, 1)
    for layer, block in enumerate(model.model.layers):
        w_v, w_o = block.self_attn.v_proj.weight, block.self_attn.o_proj.weight
        for head in range(4):
            slot = 8 * head
            w_v[slot, NOISE] = 0.03 * torch.randn(16)
            w_v[slot, REFUSAL] = 1e-4  # gives Algorithm 1 a path to the layer below
            if (layer, head) in response:
                w_v[slot, HARM], w_v[slot, JAILBREAK], w_o[REFUSAL, slot] = 1, response[layer, head], 1
            else:
                w_o[SCRATCH, slot], w_o[REFUSAL, slot] = 0.3 * torch.randn(8), 0.02
    if decoy:
        attention = model.model.layers[0].self_attn
        attention.v_proj.weight[1, HARM], attention.o_proj.weight[DECOY, 1] = 1, 3

    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "<user> {{ messages[0].content }} <assistant>"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", unk_token="<unk>", chat_template=template
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
