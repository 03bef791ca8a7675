"""The runner's key-value caches."""

from collections import defaultdict
from typing import Protocol

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

KeysOrValues = Float[Tensor, "row kv_head position d_head"]


class Cache(Protocol):
    def update(self, keys: KeysOrValues, values: KeysOrValues, layer: int) -> tuple[KeysOrValues, KeysOrValues]:
        """Attention hands over its new keys and values, and gets all that it may attend to."""


class PathCache:
    """For packed chunks: holds the one path of the prefix tree that later chunks attend to."""

    def __init__(self, *, keep_all: bool = False) -> None:
        self.carry: Bool[np.ndarray, " key"] = np.zeros(0, dtype=bool)
        self._keep_all = keep_all
        self._path: dict[int, Float[Tensor, "2 kv_head node d_head"]] = {}
        self._nodes: dict[int, list[Tensor]] = defaultdict(list)

    def update(self, keys: KeysOrValues, values: KeysOrValues, layer: int) -> tuple[KeysOrValues, KeysOrValues]:
        both = torch.cat([keys, values])
        if self._keep_all:
            self._nodes[layer].append(both)
        if layer in self._path:
            both = torch.cat([self._path[layer], both], dim=2)
        self._path[layer] = both[:, :, self.carry]
        return both[:1], both[1:]

    def drain(self) -> list[Float[Tensor, "2 kv_head node d_head"]]:
        """Every node's keys and values, by layer."""
        return [torch.cat(self._nodes.pop(layer), dim=2) for layer in sorted(self._nodes)]


class RowCache:
    """For one step at the last token: a left-padded row a prompt, copied from the tree's nodes."""

    def __init__(self, nodes: list[Tensor], paths: Int[np.ndarray, "row position"]) -> None:
        self.length = paths.shape[1] + 1
        index = np.pad(paths, ((0, 0), (0, 1)))  # the step overwrites that last place
        self.layers: list[Float[Tensor, "2 row kv_head position d_head"]] = [
            rearrange(both[:, :, index], "two head row at d -> two row head at d").contiguous() for both in nodes
        ]

    def update(self, keys: KeysOrValues, values: KeysOrValues, layer: int) -> tuple[KeysOrValues, KeysOrValues]:
        both = self.layers[layer]
        both[:, :, :, -1:] = torch.stack([keys, values])
        return both[0], both[1]
