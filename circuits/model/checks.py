"""The self-check that every model passes at load: what circuits assumes of it, measured on two short prompts."""

from dataclasses import dataclass

import torch
from einops import einsum
from torch import Tensor

from circuits.model.anatomy import Block
from circuits.model.runner import Ids, Runner

PROBES = ("Name a river.", "What is two plus two?")


@dataclass(frozen=True)
class Check:
    claim: str
    error: float  # relative, at the worst layer and prompt
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@torch.no_grad()
def self_check(runner: Runner, prompts: Ids) -> tuple[Check, ...]:
    anatomy = runner.anatomy

    def measure(block: Block) -> dict[str, Tensor]:
        weights = anatomy.output_weights(block.layer)
        heads = einsum(block.heads, weights, "prompt head d_head, head d_head d_model -> prompt d_model")
        return {
            "heads": _error(heads + anatomy.output_bias(block.layer) / block.scale, block.attn_out),
            "block": _error(block.resid_pre + block.attn_out + block.mlp_out, block.resid_post),
            "resid": block.resid_post,
        }

    found = runner.read(prompts, measure, range(anatomy.n_layers))
    packed = anatomy.logits(torch.from_numpy(found["resid"][-1:, -1]))
    plain = anatomy.bridge(torch.tensor([prompts[-1]], device=runner.device))[:, -1].to(packed)
    # INT8 rounds the activations too.
    tolerance = 0.1 if "int8" in anatomy.precision else 1e-3 if runner.dtype.itemsize >= 4 else 0.05
    return (
        Check("heads add up to what attention adds", float(found["heads"].max()), tolerance),
        Check("attention and MLP add up to what the block adds", float(found["block"].max()), tolerance),
        # Rounding builds up over the whole depth here.
        Check("packed logits equal a plain forward pass", float(_error(packed, plain)), 4 * tolerance),
    )


def _error(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)
