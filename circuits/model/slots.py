"""Continuous batching: when a reply ends, a waiting one takes its slot, so decoding never runs a thin batch."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.model.caches import KeysOrValues
from circuits.model.runner import Rows, Runner


class Slots:
    """Replies in progress, packed at the front of a key-value cache that is allocated once.

    Attention gets every slot's whole length, its unused end masked: a slice would be copied on every step.
    """

    def __init__(self, runner: Runner, like: Rows, room: int, most: int) -> None:
        self.runner, self.capacity = runner, like.cache.length + room
        token_bytes = sum(layer[:, 0, :, 0].nbytes for layer in like.cache.layers)
        self.size = max(1, min(most, runner.max_rows, runner.cache_bytes // (token_bytes * self.capacity)))
        self.layers: list[Float[Tensor, "2 slot kv_head position d_head"]] = [
            layer.new_zeros(2, self.size, layer.shape[2], self.capacity, layer.shape[4]) for layer in like.cache.layers
        ]
        self.used = 0
        self.reply, self.tokens, self.positions = np.zeros((3, self.size), dtype=np.int64)

    def admit(self, rows: Rows, row: int, reply: int, token: int) -> None:
        """Take over one of `rows`, which has just produced `token`."""
        slot, length = self.used, rows.lengths[row]
        for ours, theirs in zip(self.layers, rows.cache.layers, strict=True):
            ours[:, slot, :, :length] = theirs[:, row, :, -length:]
        self.reply[slot], self.tokens[slot], self.positions[slot] = reply, token, length
        self.used += 1

    def step(self) -> Float[Tensor, "slot d_model"]:
        tokens, positions = self.tokens[: self.used, None], self.positions[: self.used, None]
        distance = positions[..., None] - np.arange(self.capacity)
        resid = self.runner.forward(tokens, positions, distance, self, (), len(self.layers))
        self.positions += 1
        return resid[:, 0]

    def update(self, keys: KeysOrValues, values: KeysOrValues, layer: int) -> tuple[KeysOrValues, KeysOrValues]:
        both = self.layers[layer][:, : self.used]
        slots, positions = torch.arange(self.used), torch.from_numpy(self.positions[: self.used])
        both[0, slots, :, positions], both[1, slots, :, positions] = keys[:, :, 0], values[:, :, 0]
        return both[0], both[1]

    def keep(self, live: Bool[np.ndarray, " slot"], tokens: Int[np.ndarray, " slot"]) -> None:
        """Free the slots of finished replies by moving the last live ones into them."""
        self.tokens[: self.used] = tokens
        self.used = int(live.sum())
        for hole, mover in zip(np.flatnonzero(~live), self.used + np.flatnonzero(live[self.used :]), strict=False):
            for layer in self.layers:
                layer[:, hole, :, : self.positions[mover]] = layer[:, mover, :, : self.positions[mover]]
            for column in (self.reply, self.tokens, self.positions):
                column[hole] = column[mover]
