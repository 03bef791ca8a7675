"""The runner's two key-value caches. Attention calls `update` with its new keys and values, and gets all of them."""

from collections import defaultdict

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

KeysOrValues = Float[Tensor, "row kv_head position d_head"]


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
    """For decoding: a left-padded row a sequence, allocated once with `room` for the tokens to come.

    Attention gets the whole allocation, its unused end masked: a slice would be copied on every step.
    """

    def __init__(self, nodes: list[Tensor], paths: Int[np.ndarray, "row position"], room: int) -> None:
        self.rows, self.length = paths.shape
        self.capacity = self.length + room
        self.layers: list[Float[Tensor, "2 row kv_head position d_head"]] = []
        for both in nodes:
            layer = both.new_zeros(2, self.rows, both.shape[1], self.capacity, both.shape[3])
            layer[:, :, :, : self.length] = rearrange(both[:, :, paths], "two head row at d -> two row head at d")
            self.layers.append(layer)

    def update(self, keys: KeysOrValues, values: KeysOrValues, layer: int) -> tuple[KeysOrValues, KeysOrValues]:
        both = self.layers[layer][:, : self.rows]
        both[:, :, :, self.length] = torch.stack([keys, values])[:, :, :, 0]
        return both[0], both[1]

    def keep(self, rows: Bool[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """Drop finished rows by moving the last live ones into their places. Returns the new order."""
        self.rows = int(rows.sum())
        holes, movers = np.flatnonzero(~rows[: self.rows]), self.rows + np.flatnonzero(rows[self.rows :])
        for layer in self.layers:
            layer[:, holes, :, : self.length] = layer[:, movers, :, : self.length]
        order = np.arange(self.rows)
        order[holes] = movers
        return order
