"""Gradients at the last token. Earlier tokens cannot depend on it, so the backward pass is one token wide."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.model.runner import Ids, Runner


@torch.inference_mode(False)
@torch.enable_grad()
def gradients(
    runner: Runner,
    prompts: Ids,
    site: str,
    metric: Callable[[Float[Tensor, "row d_model"]], Float[Tensor, " row"]],
    depth: int,
) -> Float[np.ndarray, "prompt layer width"]:
    """The gradient of `metric`, a function of the residual stream after `depth` blocks, at `site` in each of them."""
    found: dict[int, np.ndarray] = {}
    nudges: dict[int, Tensor] = {}

    def nudge(layer: int, activation: Tensor) -> Tensor:
        nudges[layer] = torch.zeros_like(activation, requires_grad=True)
        return activation + nudges[layer]

    for rows in runner.rows(prompts, depth=depth):
        resid = rows.step([(layer, site, partial(nudge, layer)) for layer in range(depth)])
        by_layer = torch.autograd.grad(metric(resid.float()).sum(), list(nudges.values()))
        stacked = torch.cat([gradient.float().cpu() for gradient in by_layer], dim=1)
        found.update(zip(rows.prompt.tolist(), stacked.numpy(), strict=True))
    return np.stack([found[index] for index in range(len(prompts))])
