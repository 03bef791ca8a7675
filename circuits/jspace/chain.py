"""The mean Jacobian in closed form, from two forward passes and no backward pass.

Let G(t) be the Jacobian from token t's residual to the last block's outputs. The lens is its mean, and a sub-block with
Jacobian B takes it one step down: G ← G·(I + B). Chaining the means of B loses the covariance between layers, which is
the main error: a token that excites one layer excites the next. So G keeps some dependence on the token,

    G(t) = Σₖ φₖ(t)·Gₖ        Gⱼ ← Gⱼ + Σₖ Gₖ·E[φₖ B φⱼ]

The modes φ are the constant, the attention sinks, and the leading principal components of the tokens' residuals. A sink
that forms after the skipped positions is rare, but receives a hundred times the usual gradient and passes it on unlike
any other token. G₀ is the lens, and one mode is the plain chain of means. A mode costs as much as d_model tokens do.
"""

from dataclasses import dataclass
from functools import partial

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from circuits.model.linearised import Matrices, Slopes, matrices, watching
from circuits.model.passages import Passages
from circuits.model.runner import progress

_TOKENS_A_MODE = 16  # at least; with fewer, modes would fit the sample's noise
_SINK = 8  # tokens' worth of attention received; an ordinary token gets under 1
_COLUMNS = 768  # modes × rows in one product; larger ones run no faster, and hold more memory

G = Float[Tensor, "d_model mode row"]
Modes = Float[Tensor, "text position mode"]


@dataclass
class Moments:
    """One block's slopes, averaged against the modes."""

    inputs: Float[Tensor, "2 mode d_model"]  # E[φ x̂]
    flow: Float[Tensor, "head mode mode"]  # E[φ(source) flow φ(target)]
    query_key: Float[Tensor, "2 head d_head d_head"]
    neurons: Float[Tensor, "2 neuron mode*mode"]  # E[φ slope φ]


def default_modes(d_model: int) -> int:
    """Narrow models can afford more."""
    return min(max(2**14 // d_model, 8), 32)


@torch.no_grad()
def chain(passages: Passages, modes: int) -> dict[int, Float[Tensor, "d_model d_model"]]:
    anatomy, weights = passages.runner.anatomy, passages.weights / len(passages.weights)
    phi = _token_modes(passages, weights, modes)
    moments, modes, pairs = _average(passages, weights, phi), phi.shape[-1], _pairs(phi)
    quartic = (pairs.T * weights.flatten()) @ pairs
    identity = torch.eye(anatomy.d_model, device=phi.device)
    parts = [pad(rows[:, None], (0, 0, 0, modes - 1)) for rows in identity.split(max(1, _COLUMNS // modes), dim=1)]
    lens = {}
    with progress(len(moments), "Chaining", "layers") as bar:
        for layer in sorted(moments, reverse=True):
            block = _Block(matrices(anatomy, layer, _dtype(passages)), moments.pop(layer), quartic)
            for part in parts:
                block.pull_back(part)
            lens[layer - 1] = torch.cat([part[:, 0].T for part in parts]).cpu()
            bar.update()
    return lens


def _token_modes(passages: Passages, weights: Tensor, modes: int) -> Modes:
    """Orthonormal under `weights`, and zero at the positions that do not count."""
    counted, depth = weights > 0, passages.runner.anatomy.n_layers
    phi, root = counted[..., None].float(), weights[counted][:, None].sqrt()
    if (modes := min(modes, len(root) // _TOKENS_A_MODE)) <= 1:
        return phi
    resid, received = passages.survey(sorted({3 * depth * quarter // 16 for quarter in range(4)}))
    basis, sinks = root, root * (received > _SINK)[:, None]
    if sinks.any():
        basis = torch.cat([root, normalize(sinks - root * (root.T @ sinks), dim=0)], dim=1)
    features = root * normalize(resid.float() - resid.float().mean(dim=0), dim=-1).flatten(1)
    features -= basis @ (basis.T @ features)
    with torch.random.fork_rng([features.device] * features.is_cuda):
        torch.manual_seed(0)
        components, sizes, _ = torch.svd_lowrank(features, min(modes + 32, *features.shape), niter=3)
    values = torch.cat([basis, components[:, sizes > 1e-3]], dim=1)[:, :modes] / root
    phi = phi.repeat(1, 1, values.shape[1])
    phi[counted] = values
    return phi


def _average(passages: Passages, weights: Tensor, phi: Modes) -> dict[int, Moments]:
    anatomy = passages.runner.anatomy
    found: dict[int, Moments] = {}

    def add(weights: Tensor, phi: Modes, pairs: Tensor, slopes: Slopes) -> None:
        weighted = weights[..., None] * phi
        batch = Moments(
            weighted.flatten(0, 1).T @ normalize(slopes.inputs.flatten(1, 2).float(), dim=-1),
            (phi[:, None].mT @ slopes.flow.mT @ weighted[:, None]).sum(dim=0),
            einsum(weights.amax(dim=1), slopes.query_key, "text, path text head a b -> path head a b"),
            (slopes.neurons.flatten(1, 2).to(pairs.dtype).mT @ pairs).float(),
        )
        if (total := found.setdefault(slopes.layer, batch)) is not batch:
            for name, value in vars(batch).items():
                getattr(total, name).add_(value)

    for rows in passages.batches(6, "Averaging the blocks"):
        pairs = (weights[rows].reshape(-1, 1) * _pairs(phi[rows])).to(_dtype(passages))
        see = partial(add, weights[rows], phi[rows], pairs)
        passages.run(rows, watching(anatomy, weights[rows] > 0, see), anatomy.n_layers)
    return found


class _Block:
    def __init__(self, weights: Matrices, moments: Moments, quartic: Float[Tensor, "mode*mode mode*mode"]) -> None:
        self.weights, self.inputs, self.quartic = weights, moments.inputs, quartic
        self.flow = moments.flow.to(weights.qkv)
        neurons = rearrange(moments.neurons, "path neuron (j k) -> neuron (path j) k", j=self.flow.shape[-1])
        self.neurons = neurons.to(weights.qkv)
        # The query and key paths are small, so their means serve every mode.
        self.scores = (moments.query_key.to(weights.qkv) @ weights.qkv[:2]).sum(dim=0).flatten(0, 1)

    def pull_back(self, g: G) -> None:
        """From the block's output to its input, in place."""
        g += _without_radial(self._mlp(g.to(self.flow)).float(), self.inputs[1], self.quartic)
        g += _without_radial(self._attention(g.to(self.flow)).float(), self.inputs[0], self.quartic)

    def _mlp(self, g: G) -> G:
        hidden = _through(self.weights.mlp_out, g)
        by_path = rearrange(self.neurons @ hidden, "neuron (path mode) row -> (neuron path) mode row", path=2)
        return _through(self.weights.mlp_in.flatten(0, 1), by_path)

    def _attention(self, g: G) -> G:
        z = _through(self.weights.attention_out, g)
        values = self.flow[:, None] @ z.unflatten(0, (len(self.flow), -1))
        return _through(self.weights.qkv[2].flatten(0, 1), values.flatten(0, 1)) + _through(self.scores, z)


def _pairs(phi: Modes) -> Float[Tensor, "token mode*mode"]:
    return rearrange(phi[..., None] * phi[..., None, :], "text position j k -> (text position) (j k)")


def _through(weight: Float[Tensor, "out in"], g: Float[Tensor, "out mode row"]) -> Float[Tensor, "in mode row"]:
    return (weight.T @ g.flatten(1)).unflatten(1, g.shape[1:])


def _without_radial(g: G, unit: Float[Tensor, "mode d_model"], quartic: Tensor) -> G:
    """g·(I − x̂x̂ᵀ): a norm on either side of a sub-block hides the length of its input x."""
    along = (unit @ g.flatten(1)).view(len(quartic), -1)
    return g - (unit.T @ (quartic @ along).view(len(unit), -1)).view_as(g)


def _dtype(passages: Passages) -> torch.dtype:
    """For the large products. float16 has too little range for them."""
    return torch.bfloat16 if passages.runner.dtype == torch.bfloat16 else torch.float32
