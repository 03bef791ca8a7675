"""A block's Jacobian as fixed matrices around slopes that vary by token, in one form for every family.

    MLP        W_out · diag(slope) · [W_gate; W_up]
    attention  W_O · (flow · W_V  +  Q · W_Q  +  K · W_K), by head

A norm on either side puts its gain into the matrices and its 1 / scale into the slopes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.errors import CircuitsError
from circuits.model.anatomy import Anatomy, Hooks, gain, matrix

ByHead = Float[Tensor, "text head position d_head"]

_NORMS = ("ln1", "ln1_post", "ln2", "ln2_post", "attn.q_norm", "attn.k_norm")
_SITES = (
    *("resid_pre", "attn_out", "scores", "pattern", "mlp.gate.hook_out", "mlp.in.hook_out"),
    *("attn.hook_rot_q", "attn.hook_rot_k", "attn.v.hook_out", "attn.hook_cos", "attn.hook_sin"),
)


@dataclass(frozen=True)
class Matrices:
    qkv: Float[Tensor, "3 head d_head d_model"]
    attention_out: Float[Tensor, "d_model head*d_head"]
    mlp_in: Float[Tensor, "neuron 2 d_model"]  # gate and up
    mlp_out: Float[Tensor, "d_model neuron"]


@dataclass(frozen=True)
class Slopes:
    layer: int
    inputs: Float[Tensor, "2 text position d_model"]  # of attention, and of the MLP
    flow: Float[Tensor, "text head target source"]
    query_key: Float[Tensor, "2 text head d_head d_head"]  # Q and K, summed over the positions that count
    neurons: Float[Tensor, "2 text position neuron"]  # by the gate, and by the up projection


def matrices(anatomy: Anatomy, layer: int, dtype: torch.dtype) -> Matrices:
    block = anatomy.bridge.blocks[layer]
    gains = {name: gain(norm) for name, norm in _norms(block).items()}

    def read(part: Any, before: str = "", after: str = "") -> Tensor:
        weight = matrix(part, dtype)
        if after in gains:  # Qwen3's query and key norms have one gain for all heads
            weight = weight * gains[after].to(dtype).repeat(len(weight) // len(gains[after]))[:, None]
        return weight * gains[before].to(dtype) if before in gains else weight

    qkv = (read(block.attn.submodules[name], "ln1", f"attn.{name}_norm") for name in "qkv")
    return Matrices(
        torch.stack([_each_head(w.unflatten(0, (-1, anatomy.d_head))[None], anatomy.n_heads)[0] for w in qkv]),
        read(block.attn.o, after="ln1_post"),
        torch.stack([read(block.mlp.submodules[name], "ln2") for name in ("gate", "in")], dim=1),
        read(block.mlp.out, after="ln2_post"),
    )


def watching(anatomy: Anatomy, counted: Bool[Tensor, "text position"], see: Callable[[Slopes], None]) -> Hooks:
    """Hooks that call `see` as each block but the first ends."""
    seen: dict[str, Tensor] = {}

    def finish(layer: int, _resid: Tensor) -> None:
        block = anatomy.bridge.blocks[layer]
        if set(_SITES) - set(seen) or seen["attn.hook_cos"].shape[-1] != anatomy.d_head:
            raise CircuitsError("The chain needs gated MLPs and fully rotary attention. Use the exact method.")
        one = counted.new_ones(*counted.shape, 1, dtype=torch.float32)
        inverse = {name: 1 / seen.get(f"{name}.hook_scale", one).float() for name in _NORMS}
        gate, up = seen["mlp.gate.hook_out"], seen["mlp.in.hook_out"]
        scale = (inverse["ln2"] * inverse["ln2_post"]).to(gate)
        active, derivative = torch.func.vjp(block.mlp.original_component.act_fn, gate)[:2]
        neurons = torch.stack([derivative(up * scale)[0], active * scale])
        inputs = torch.stack([seen["resid_pre"], seen["resid_pre"] + seen["attn_out"]])
        see(Slopes(layer, inputs, *_attention(block.attn.original_component, seen, inverse, counted), neurons))

    sites = [*_SITES, *(f"{name}.hook_scale" for name in _norms(anatomy.bridge.blocks[0]))]
    for layer in range(1, anatomy.n_layers):
        yield from ((layer, site, partial(seen.__setitem__, site)) for site in sites)
        yield layer, "resid_post", partial(finish, layer)


def _attention(
    module: Any, seen: dict[str, Tensor], inverse: dict[str, Tensor], counted: Tensor
) -> tuple[Tensor, Tensor]:
    pattern, cos, sin = (seen[site].float() for site in ("pattern", "attn.hook_cos", "attn.hook_sin"))
    values = rearrange(seen["attn.v.hook_out"], "text at (head d) -> text head at d", d=cos.shape[-1])
    q, k, v = (
        _each_head(x.float(), pattern.shape[1]) for x in (seen["attn.hook_rot_q"], seen["attn.hook_rot_k"], values)
    )
    z = pattern @ v
    by_head = {name: _each_head(x, len(q[0])) if x.ndim == 4 else x[:, None] for name, x in inverse.items()}
    reads, writes = (by_head[name] * counted[:, None, :, None] for name in ("ln1", "ln1_post"))
    written = pattern * writes
    pull = written * module.scaling
    if cap := getattr(module, "attn_logit_softcapping", None):
        pull = pull * (1 - (seen["scores"].float().clamp(min=-cap) / cap) ** 2)
    query = _score_path(pull * (reads * by_head["attn.q_norm"]), z, v, k, cos[0], sin[0])
    key = -_score_path(pull.mT * (reads * by_head["attn.k_norm"]), v, z, q, cos[0], sin[0])
    return written * reads.mT, torch.stack([query, key])


def _score_path(
    pull: Float[Tensor, "text head i j"], own: ByHead, other: ByHead, partner: ByHead, cos: Tensor, sin: Tensor
) -> Float[Tensor, "text head d_head d_head"]:
    """Σᵢⱼ pullᵢⱼ · (otherⱼ − ownᵢ) ⊗ Rᵢᵀ partnerⱼ, where Rᵢ is position i's rotation.

    Raising the score of target t for source s moves z_t along v_s − z_t. For queries i is t; for keys, s.
    """

    def unrotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = (x * sin).chunk(2, dim=-1)
        return x * cos + torch.cat([second, -first], dim=-1)

    outer = "text head at out, text head at d -> text head out d"
    towards = einsum(other, unrotate(partner, pull.mT @ cos, pull.mT @ sin), outer)
    return towards - einsum(own, unrotate(pull @ partner, cos, sin), outer)


def _each_head(x: Tensor, heads: int) -> Tensor:
    return repeat(x, "text kv ... -> text (kv group) ...", group=heads // x.shape[1])


def _norms(block: Any) -> dict[str, Any]:
    parts = block.submodules | {f"attn.{name}": part for name, part in block.attn.submodules.items()}
    return {name: parts[name] for name in _NORMS if name in parts}
