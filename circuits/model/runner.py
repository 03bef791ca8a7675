"""The one batched runner. All capture, edits and generation go through it, in one of two layouts.

`read` packs prompts into a prefix tree (see packing.py), stops at the last layer needed and reduces inside the hooks.
`rows` prefills each prompt once in the same way, then hands out batches that stand just before the last token. An
edit there leaves earlier keys and values alone, so one prefill serves any number of conditions.
Memory is bounded by `width` and `cache_bytes`, whatever the number of prompts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from circuits.errors import CircuitsError
from circuits.model.anatomy import Anatomy, Block, Hooks
from circuits.model.caches import Cache, PathCache, RowCache
from circuits.model.edits import Conditions, running
from circuits.model.packing import Chunk, PrefixTree
from circuits.model.quantization import mixes_rows

Ids = Sequence[Sequence[int]]
Reduce = Callable[[Block], dict[str, Tensor]]


def progress(total: int, what: str, unit: str) -> tqdm:
    """A bar that appears only for work that lasts. TQDM_DISABLE=1 hides it."""
    return tqdm(total=total, desc=what, unit=f" {unit}", leave=False, delay=2, mininterval=0.5)


class Runner:
    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        embedding = anatomy.bridge.original_model.get_input_embeddings().weight
        self.device, self.dtype = embedding.device, embedding.dtype
        # Eager attention is quadratic in the chunk, so a chunk is only as wide as the matrix products need.
        self.width = 256 if self.device.type == "cpu" else 1024
        self.cache_bytes = 2**30 if self.device.type == "cpu" else 2**32
        self.alone = mixes_rows(anatomy.bridge.original_model)  # then a pass holds one prompt
        self.max_rows = 1 if self.alone else 256

    @torch.no_grad()
    def read(
        self, prompts: Ids, reduce: Reduce, layers: Sequence[int], conditions: Conditions | None = None
    ) -> dict[str, np.ndarray]:
        """What `reduce` returns for each block in `layers` (ascending), as [prompt, layer, ...].

        With `conditions` it is [prompt, condition, layer, ...], and each costs one more leaf of the tree: one token.
        """
        if not len(layers) or list(layers) != sorted(set(layers) & set(range(self.anatomy.n_layers))):
            raise CircuitsError(f"Layers must ascend within 0 to {self.anatomy.n_layers - 1}; got {list(layers)}.")
        shape = (len(prompts), len(conditions)) if conditions else (len(prompts),)
        tree = PrefixTree.with_copies(prompts, len(conditions)) if conditions else PrefixTree.build(prompts)
        found: dict[str, np.ndarray] = {}
        slot = {layer: index for index, layer in enumerate(layers)}

        def store(rows: tuple[np.ndarray, ...], block: Block) -> None:
            for name, tensor in reduce(block).items():
                array = tensor.cpu().numpy()
                if name not in found:
                    found[name] = np.zeros((*shape, len(layers), *array.shape[1:]), array.dtype)
                np.moveaxis(found[name], len(shape), 0)[slot[block.layer]][rows] = array

        def hooks(chunk: Chunk) -> Hooks:
            if len(chunk.prompts):
                rows = np.unravel_index(chunk.prompts, shape)
                yield from conditions.hooks(rows[0], rows[1], (0, chunk.ends)) if conditions else ()
                yield from self.anatomy.watching(layers, lambda nodes: nodes[0, chunk.ends], partial(store, rows))

        self.run_packed(tree, hooks, depth=layers[-1] + 1)
        return found

    @torch.no_grad()
    def run_packed(
        self, tree: PrefixTree, hooks: Callable[[Chunk], Hooks], depth: int, cache: PathCache | None = None
    ) -> None:
        cache = cache or PathCache()
        total = sum(map(len, tree.paths)) if self.alone else len(tree.tokens)
        with progress(total, "Reading", "tokens") as bar:
            for chunk in tree.alone() if self.alone else tree.chunks(self.width):
                cache.carry = chunk.carry
                self.forward(
                    chunk.tokens[None], chunk.positions[None], chunk.distance[None], cache, hooks(chunk), depth
                )
                bar.update(len(chunk.tokens))

    def rows(self, prompts: Ids, *, conditions: int = 1, depth: int | None = None) -> Iterator["Rows"]:
        """Batches that cover every (prompt, condition) once."""
        depth = depth or self.anatomy.n_layers
        token_bytes = 2 * depth * self.anatomy.n_kv_heads * self.anatomy.d_head * self.dtype.itemsize
        pending = sorted(range(len(prompts)), key=lambda index: (len(prompts[index]), prompts[index]))
        while pending:
            # Longest first, so that a batch's first prompt sets its padded length.
            fits = max(1, min(self.max_rows, self.cache_bytes // (token_bytes * len(prompts[pending[-1]]))))
            size = -(-len(pending) // -(-len(pending) // fits))
            group, pending = np.array(pending[-size:]), pending[:-size]
            tree, cache = PrefixTree.build([prompts[index][:-1] for index in group]), PathCache(keep_all=True)
            self.run_packed(tree, lambda _chunk: [], depth, cache)
            nodes = cache.drain()
            for batch in np.array_split(np.arange(size * conditions), -(-size * conditions // fits)):
                member, condition = np.divmod(batch, conditions)
                lengths = np.array([len(tree.paths[index]) for index in member])
                paths = np.stack([np.pad(tree.paths[i], (lengths.max() - len(tree.paths[i]), 0)) for i in member])
                last = np.array([prompts[index][-1] for index in group[member]])
                rows = Rows(self, RowCache(nodes, paths), group[member], condition, last, lengths + 1)
                yield rows
                rows.cache.layers.clear()  # the caller's loop variable would keep it beside the next one
            del nodes

    def forward(
        self,
        tokens: Int[np.ndarray, "row node"],
        positions: Int[np.ndarray, "row node"],
        distance: Int[np.ndarray, "row node key"],
        cache: Cache | None,
        hooks: Hooks,
        depth: int,
    ) -> Float[Tensor, "row node d_model"]:
        """The residual stream after `depth` blocks."""
        as_tensor = partial(torch.as_tensor, device=self.device)
        lowest = torch.finfo(self.dtype).min
        mask = torch.where(as_tensor(distance[:, None] < 0), lowest, 0).to(self.dtype)
        totals: dict[int, Tensor] = {}

        def total(layer: int, resid: Tensor) -> None:
            totals[layer] = resid.detach().sum(dtype=torch.float32)

        def narrow(window: int, scores: Tensor) -> Tensor:
            # An explicit mask overrides the model's sliding window, so it is put back here.
            return scores.masked_fill(torch.as_tensor(distance[:, None] >= window, device=scores.device), lowest)

        farthest = distance.max()
        own: list[Any] = [(layer, "resid_post", partial(total, layer)) for layer in range(depth)]
        own += [(layer, "scores", partial(narrow, w)) for layer, w in self.anatomy.windows.items() if w <= farthest]
        if self.anatomy.bridge.original_model.training:
            raise CircuitsError("The model is in training mode, where dropout is on. Call model.bridge.eval().")
        with self.anatomy.hooked([*own, *hooks]), running():
            resid = self.anatomy.bridge(
                as_tensor(tokens),
                attention_mask=mask,
                position_ids=as_tensor(positions),
                past_key_values=cache,
                stop_at_layer=depth,
            )
        for layer, value in totals.items():
            if not value.isfinite():
                raise CircuitsError(
                    f"Layer {layer} gives NaN or infinity in {self.dtype}. "
                    "Load the model in bfloat16 or float32; if it stays, the checkpoint is damaged."
                )
        return resid


@dataclass(frozen=True)
class Rows:
    """Prompts whose last token is still to be run."""

    runner: Runner
    cache: RowCache
    prompt: Int[np.ndarray, " row"]
    condition: Int[np.ndarray, " row"]
    tokens: Int[np.ndarray, " row"]
    lengths: Int[np.ndarray, " row"]

    def step(self, hooks: Hooks = ()) -> Float[Tensor, "row d_model"]:
        back, positions = np.arange(self.cache.length)[::-1], self.lengths[:, None] - 1
        distance = np.where(back <= positions, back, -1)[:, None]
        depth = len(self.cache.layers)
        return self.runner.forward(self.tokens[:, None], positions, distance, self.cache, hooks, depth)[:, 0]
