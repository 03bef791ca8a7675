"""Plain text as `JacobianLens.fit` reads it, for fitting and measuring lenses: no chat template, 128 tokens at most."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits.errors import CircuitsError
from circuits.model.anatomy import Hooks
from circuits.model.runner import Runner, progress

MAX_TOKENS, SKIPPED = 128, 16


@dataclass(frozen=True)
class Passages:
    runner: Runner
    tokens: Int[Tensor, "text position"]  # padded on the right, where no earlier token sees it
    weights: Float[Tensor, "text position"]  # a text's sum to 1, and leave out its first 16 tokens and its last

    @classmethod
    def encode(cls, runner: Runner, texts: Sequence[str]) -> Self:
        encoded = [runner.anatomy.bridge.to_tokens(text)[0, :MAX_TOKENS].cpu() for text in texts]
        weights = torch.zeros(len(texts), max(map(len, encoded)))
        for row, ids in enumerate(encoded):
            if len(ids) <= SKIPPED + 1:
                raise CircuitsError(
                    f"The text {texts[row][:50]!r} has {len(ids)} tokens, and a lens skips the first {SKIPPED} and "
                    f"the last. Give paragraphs of ordinary prose, best of {MAX_TOKENS} tokens or more."
                )
            weights[row, SKIPPED : len(ids) - 1] = 1 / (len(ids) - 1 - SKIPPED)
        return cls(runner, pad_sequence(encoded, batch_first=True), weights.to(runner.device))

    def batches(self, size: int, what: str) -> Iterator[slice]:
        size = 1 if self.runner.alone else size
        with progress(len(self.tokens), what, "texts") as bar:
            for start in range(0, len(self.tokens), size):
                yield slice(start, start + size)
                bar.update(len(self.tokens[start : start + size]))

    def run(self, rows: slice, hooks: Hooks, depth: int) -> Float[Tensor, "text position d_model"]:
        at = np.arange(self.tokens.shape[1])
        return self.runner.forward(self.tokens[rows].numpy(), at[None], (at[:, None] - at)[None], None, hooks, depth)

    @torch.no_grad()
    def survey(self, layers: Sequence[int]) -> tuple[Float[Tensor, "token layer d_model"], Float[Tensor, " token"]]:
        """For each token that counts: these blocks' outputs, and the attention that it receives in a mean head."""
        seen: dict[tuple[int, str], Tensor] = {}
        hooks = [(*at, partial(seen.__setitem__, at)) for at in product(layers, ("resid_post", "pattern"))]
        resid, received = [], []
        for rows in self.batches(6, "Reading"):
            self.run(rows, hooks, max(layers) + 1)
            counted = self.weights[rows] > 0
            pattern = torch.stack([seen[layer, "pattern"].float().mean(dim=1) for layer in layers]).mean(dim=0)
            resid.append(torch.stack([seen[layer, "resid_post"] for layer in layers], dim=2)[counted])
            received.append((pattern * counted[..., None]).sum(dim=1)[counted])
        return torch.cat(resid), torch.cat(received)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def jacobian_rows(
        self, directions: Float[np.ndarray, "direction d_model"]
    ) -> Float[np.ndarray, "text direction layer d_model"]:
        """vᵀJ for each text's exact Jacobian J, at one backward pass a direction v."""
        depth, found = self.runner.anatomy.n_layers, []
        sources: dict[int, Tensor] = {}

        def keep(layer: int, resid: Tensor) -> Tensor:
            sources[layer] = resid if layer else resid.detach().requires_grad_()
            return sources[layer]

        for rows in self.batches(4, "Measuring the lens"):
            final = self.run(rows, [(layer, "resid_post", partial(keep, layer)) for layer in range(depth - 1)], depth)
            weights, by_direction = self.weights[rows], []
            for direction in final.new_tensor(directions):
                cotangent = (weights > 0)[..., None] * direction
                gradients = torch.autograd.grad(final, list(sources.values()), cotangent, retain_graph=True)
                means = [einsum(g.to(weights), weights, "text at d, text at -> text d") for g in gradients]
                by_direction.append(torch.stack(means, dim=1))
            found.append(torch.stack(by_direction, dim=1).cpu().numpy())
            del final
            sources.clear()  # or this graph would live beside the next
        return np.concatenate(found)
