"""Where things are in a bridged model: hook points, weights per head, and what differs between families."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from circuits.errors import CircuitsError
from circuits.model.quantization import format_of, keep_readable, precision_of

Hook = Callable[[Tensor], Tensor | None]
Hooks = Iterable[tuple[int, str, Hook]]  # layer, site, function

# "attn_out" and "mlp_out" are what the block adds, after the norms of Gemma 2 and OLMo 2.
SITES = {
    "resid_pre": "hook_in",
    "resid_post": "hook_out",
    "z": "attn.o.hook_in",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "attn_scale": "ln1_post.hook_scale",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
}


@dataclass(frozen=True)
class Block:
    """One block at each prompt's last token, in float32."""

    layer: int
    z: Float[Tensor, "prompt head d_head"]
    scale: Float[Tensor, "prompt 1"]  # of the norm after attention; 1 where there is none
    resid_pre: Float[Tensor, "prompt d_model"]
    attn_out: Float[Tensor, "prompt d_model"]
    mlp_out: Float[Tensor, "prompt d_model"]
    resid_post: Float[Tensor, "prompt d_model"]

    @property
    def heads(self) -> Float[Tensor, "prompt head d_head"]:
        """Head outputs such that heads · `Anatomy.output_weights` is what attention really adds."""
        return self.z / self.scale[..., None]

    def tensor(self, array: Any) -> Tensor:
        """An array as float32 on this block's device."""
        return torch.as_tensor(array, dtype=torch.float32, device=self.z.device)


class Anatomy:
    def __init__(self, bridge: Any) -> None:
        self.bridge = bridge
        self.n_layers: int = bridge.cfg.n_layers
        self.n_heads: int = bridge.cfg.n_heads
        self.n_kv_heads: int = bridge.cfg.n_key_value_heads or self.n_heads
        self.d_model: int = bridge.cfg.d_model
        self.d_head: int = bridge.cfg.d_head
        self.norm_after_attention = "ln1_post" in bridge.blocks[0].submodules
        self.precision = precision_of(bridge)
        keep_readable(bridge.original_model)
        config = bridge.original_model.config
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * self.n_layers
        self.windows: dict[int, int] = {
            layer: window for layer, kind in enumerate(kinds) if window and kind == "sliding_attention"
        }

    @contextmanager
    def hooked(self, hooks: Hooks) -> Iterator[None]:
        """Attach hooks for one `with` block. They run after any that the user has attached."""
        with ExitStack() as stack:
            for layer, site, hook in hooks:
                name = f"blocks.{layer}.{SITES.get(site, site)}"
                if (point := self.bridge.get_hook_point(name)) is None:
                    raise CircuitsError(f"This architecture is not supported: it has no {name}.")
                stack.enter_context(point.register_forward_hook(lambda _point, _args, out, hook=hook: hook(out)))
            yield

    def watching(
        self, layers: Iterable[int], select: Callable[[Tensor], Tensor], see: Callable[[Block], None]
    ) -> Hooks:
        """Hooks that call `see` as each block ends. `select` picks [prompt, width] from [row, position, width]."""
        seen: dict[str, Tensor] = {}

        def keep(site: str, activation: Tensor) -> None:
            seen[site] = select(activation).float()

        def finish(layer: int, resid_post: Tensor) -> None:
            if silent := set(sites) - set(seen):
                raise CircuitsError(f"This architecture fails the self-check: its blocks do not expose {min(silent)}.")
            z = rearrange(seen["z"], "prompt (head d_head) -> prompt head d_head", head=self.n_heads)
            scale = seen.get("attn_scale", z.new_ones(len(z), 1))
            parts = seen["resid_pre"], seen["attn_out"], seen["mlp_out"], select(resid_post).float()
            see(Block(layer, z, scale, *parts))

        sites = ["resid_pre", "z", "attn_out", "mlp_out"] + ["attn_scale"] * self.norm_after_attention
        for layer in layers:
            yield from ((layer, site, partial(keep, site)) for site in sites)
            yield layer, "resid_post", partial(finish, layer)

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """W_O, with the gain of a norm after attention folded in."""
        weights = matrix(self.bridge.blocks[layer].attn.o).T * self._output_gain(layer)
        return rearrange(weights, "(head d_head) d_model -> head d_head d_model", head=self.n_heads)

    def output_bias(self, layer: int) -> Float[Tensor, " d_model"] | float:
        """What attention adds that belongs to no head, before the norm's scale."""
        bias = self.bridge.blocks[layer].attn.o.original_component.bias
        return 0.0 if bias is None else bias.detach().float() * self._output_gain(layer)

    def value_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """W_V for each query head; heads that share keys and values repeat it."""
        weights = matrix(self.bridge.blocks[layer].attn.v)
        pattern = "(kv d_head) d_model -> (kv group) d_head d_model"
        return repeat(weights, pattern, kv=self.n_kv_heads, group=self.n_heads // self.n_kv_heads)

    def logits(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        """The final norm, the unembedding and any soft cap."""
        normed = self.bridge.ln_final(resid.to(self.bridge.unembed.original_component.weight))
        return self.bridge.adapter.apply_output_logits_transform(self.bridge.unembed(normed)).float()

    def _output_gain(self, layer: int) -> Float[Tensor, " d_model"] | float:
        return gain(self.bridge.blocks[layer].ln1_post) if self.norm_after_attention else 1.0


@torch.no_grad()
def matrix(component: Any, dtype: torch.dtype = torch.float32) -> Float[Tensor, "out in"]:
    """The matrix that a linear layer applies, however it is stored."""
    linear = component.original_component
    if type(linear) is torch.nn.Linear:
        return linear.weight.detach().to(dtype)
    if format_of(linear):
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        return dequantize_bnb_weight(linear.weight, getattr(linear, "state", None)).to(dtype)
    if not hasattr(linear, "in_features"):
        raise CircuitsError(f"This architecture is not supported: its projections are {type(linear).__name__}.")
    # An adapter or another quantizer: read its answers to zero and to each unit vector, scaled far above the bias.
    like = next(tensor for tensor in (*linear.parameters(), *linear.buffers()) if tensor.is_floating_point())
    answers = linear(256 * torch.eye(linear.in_features + 1, linear.in_features).to(like)).float()
    return ((answers[:-1] - answers[-1]).T / 256).to(dtype)


@torch.no_grad()
def gain(norm: Any) -> Float[Tensor, " width"]:
    """An RMS norm's gain, whether stored as w or as 1 + w: its output for a constant vector far above epsilon."""
    module = norm.original_component
    return module(torch.full_like(module.weight, 1024, dtype=torch.float32)).float()
