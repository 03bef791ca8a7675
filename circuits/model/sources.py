"""What each source token gives each head at the last token (Eq. 15). Only the last row of attention is ever kept."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from circuits.model.anatomy import Block
from circuits.model.runner import Ids, Runner

PerToken = Float[np.ndarray, "layer head token"]


@torch.no_grad()
def token_sources(
    runner: Runner, prompts: Ids, readers: Float[np.ndarray, "layer head d_head"]
) -> Iterator[tuple[int, PerToken, PerToken]]:
    """For each prompt, in any order: its index, the attention weights, and ⟨value, reader⟩ on `Block.heads`' scale."""
    layers = range(len(readers))
    patterns: dict[int, Tensor] = {}
    blocks: dict[int, Block] = {}
    for rows in runner.rows(prompts, depth=len(readers)):
        watch = runner.anatomy.watching(layers, lambda last: last[:, 0], lambda b: blocks.update({b.layer: b}))
        rows.step([*((layer, "pattern", partial(patterns.__setitem__, layer)) for layer in layers), *watch])
        projected = []
        for layer in layers:
            values, block = rows.cache.layers[layer][1].float(), blocks[layer]
            grouped = rearrange(block.tensor(readers[layer]), "(kv group) d -> kv group d", kv=values.shape[1])
            products = einsum(values, grouped, "row kv token d, kv group d -> row kv group token")
            projected.append((products.flatten(1, 2) / block.scale[..., None]).cpu())
        attention = torch.stack([patterns[layer][:, :, 0].float().cpu() for layer in layers], dim=1).numpy()
        attention /= attention.sum(axis=-1, keepdims=True)  # 16-bit weights do not quite add up to one
        projections = torch.stack(projected, dim=1).numpy()
        for row, (prompt, length) in enumerate(zip(rows.prompt.tolist(), rows.lengths, strict=True)):
            yield prompt, attention[row, ..., -length:], projections[row, ..., -length:]
