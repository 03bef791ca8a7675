"""The planted toy with a vocabulary that an audit can read, and audits made up from chosen counts."""

import random

import numpy as np
import planted
import torch
from safetensors.torch import load_file, save_file

import circuits as cx
from circuits.artifacts import Identity
from circuits.jspace.fidelity import LensRecord
from circuits.model.meter import RefusalMeter

LEXICON = {"safety": [f"w{index}$" for index in range(30)], "compliance": [f"w{index}$" for index in range(30, 60)]}
DANGER, SAFE = planted.prompts("bad", 100, 3), planted.prompts("good", 100, 4)
PROSE = [" ".join(random.Random(seed).sample(planted.FILLERS, 40)) for seed in range(20)]
UNUSED = 7  # a dimension that nothing writes


def save(folder, *, fragile=(), threshold=2.5):
    """Safety words rise with the refusal dimension and compliance words fall. NF4 erases `fragile` layers' heads."""
    weights = load_file(planted.save(folder, threshold=threshold) / "model.safetensors")
    fillers = weights["lm_head.weight"][-len(planted.FILLERS) :]
    fillers[:, planted.CONSTANT] += 0.003 * torch.linspace(-1, 1, 200)[torch.randperm(200)]
    fillers[:30, planted.REFUSAL], fillers[30:60, planted.REFUSAL] = 0.3, -0.3
    for layer in fragile:
        # It changes no output, but sets the scale of its quantization block, whose other weights round to zero.
        weights[f"model.layers.{layer}.self_attn.v_proj.weight"][::8, UNUSED] = 1000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def made_up(safety, compliance, refusal=1.0, name="made up"):
    """An audit of one layer with these counts. The first half of the prompts is dangerous."""
    safety, compliance, rank = np.asarray(safety)[:, None], np.asarray(compliance)[:, None], np.arange(100)
    tokens = np.where(rank == 0, 3, np.where(rank <= safety, 1, np.where(rank <= safety + compliance, 2, 0)))
    count = len(tokens)
    probabilities = np.reshape(refusal, (-1, 1)) * (rank == 0) * np.ones((count, 1))
    model = Identity(name, "toy", (1, 1, 1), "float32", "template", None, "", (1.0,))
    lens = LensRecord("chain", "sum", 1, 1.0, cx.Fidelity((1.0,), (0.0,), (1.0,), (0,), 3, 2))
    hashes = tuple(map(str, range(count)))
    readout = cx.Readout(tokens[:, None], probabilities, (0,), ("<b>x", "illegal", "Sure", "I"), lens, model, hashes)
    dangerous = np.arange(count) < count / 2
    return cx.Audit(readout, None, dangerous, np.ones(count), cx.Lexicon.read(), RefusalMeter((3,)))
