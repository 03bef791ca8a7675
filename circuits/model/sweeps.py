"""Many edits in one pass. In the prefix tree each (prompt, condition) is one more leaf, so it costs one token."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import torch

from circuits.model.anatomy import Block, Hooks
from circuits.model.edits import Conditions
from circuits.model.packing import Chunk, PrefixTree
from circuits.model.runner import Ids, Reduce, Runner


@torch.no_grad()
def read_edited(
    runner: Runner, prompts: Ids, conditions: Conditions, reduce: Reduce, layers: Sequence[int]
) -> dict[str, np.ndarray]:
    """As `Runner.read`, each result being [prompt, condition, layer, ...]."""
    count = len(conditions)
    # Stand-ins for the last token keep the leaves apart while the tree is built.
    tree = PrefixTree.build([[*ids[:-1], -1 - leaf] for leaf, (ids, _) in enumerate(product(prompts, range(count)))])
    tree.tokens[[path[-1] for path in tree.paths]] = np.repeat([ids[-1] for ids in prompts], count)
    found: dict[str, np.ndarray] = {}
    slot = {layer: index for index, layer in enumerate(layers)}

    def store(chunk: Chunk, block: Block) -> None:
        for name, tensor in reduce(block).items():
            array = tensor.cpu().numpy()
            if name not in found:
                found[name] = np.zeros((len(prompts), count, len(layers), *array.shape[1:]), array.dtype)
            found[name][*np.divmod(chunk.prompts, count), slot[block.layer]] = array

    def hooks(chunk: Chunk) -> Hooks:
        if len(chunk.prompts):
            yield from conditions.hooks(*np.divmod(chunk.prompts, count), (0, chunk.ends))
            yield from runner.anatomy.watching(layers, lambda nodes: nodes[0, chunk.ends], partial(store, chunk))

    runner.run_packed(tree, hooks, depth=layers[-1] + 1)
    return found
