"""Many prompts as one sequence with no padding and no repeated work.

The prompts' tokens form a prefix tree. Laid out depth first, each distinct prefix (the chat template, a shared
jailbreak preamble, a duplicate) appears once, and a node's descendants are the run of nodes that follows it. The
layout is cut into chunks. A chunk attends to itself and to the ancestors of its first node, so only one path's
keys and values outlive it. The layout depends on the set of prompts and not on their order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Int


@dataclass(frozen=True)
class Chunk:
    """One forward pass. Its keys are the ancestors carried over, then its own nodes."""

    tokens: Int[np.ndarray, " node"]
    positions: Int[np.ndarray, " node"]
    distance: Int[np.ndarray, "node key"]  # how far back a key lies; negative where the node may not see it
    carry: Bool[np.ndarray, " key"]  # the keys that the next chunk needs
    prompts: Int[np.ndarray, " prompt"]  # the prompts that end here
    ends: Int[np.ndarray, " prompt"]  # and their last nodes


@dataclass(frozen=True)
class PrefixTree:
    tokens: Int[np.ndarray, " node"]
    depth: Int[np.ndarray, " node"]
    subtree_end: Int[np.ndarray, " node"]
    paths: list[Int[np.ndarray, " position"]]  # each prompt's nodes

    @classmethod
    def build(cls, prompts: Sequence[Sequence[int]]) -> Self:
        tokens: list[int] = []
        depth: list[int] = []
        subtree_end = np.zeros(sum(map(len, prompts)), dtype=np.int64)
        path = np.zeros(0, dtype=np.int64)
        paths = [path] * len(prompts)
        previous: Sequence[int] = []
        for index in sorted(range(len(prompts)), key=lambda index: list(prompts[index])):
            ids = prompts[index]
            shared = next((at for at, (a, b) in enumerate(zip(previous, ids, strict=False)) if a != b), len(previous))
            path = np.concatenate([path[:shared], len(tokens) + np.arange(len(ids) - shared)])
            tokens.extend(ids[shared:])
            depth.extend(range(shared, len(ids)))
            subtree_end[path] = len(tokens)
            paths[index], previous = path, ids
        return cls(np.array(tokens, dtype=np.int64), np.array(depth, dtype=np.int64), subtree_end[: len(tokens)], paths)

    @classmethod
    def with_copies(cls, prompts: Sequence[Sequence[int]], copies: int) -> Self:
        """Each prompt `copies` times in a row, the copies sharing all but their last token."""
        repeated = [ids for ids in prompts for _ in range(copies)]
        # Stand-ins for the last token keep the leaves apart while the tree is built.
        tree = cls.build([[*ids[:-1], -1 - leaf] for leaf, ids in enumerate(repeated)])
        tree.tokens[[path[-1] for path in tree.paths]] = [ids[-1] for ids in repeated]
        return tree

    def chunks(self, width: int) -> Iterator[Chunk]:
        """Equal chunks of at most `width` nodes."""
        last_nodes = np.array([path[-1] for path in self.paths])
        carried = np.zeros(0, dtype=np.int64)
        for nodes in np.array_split(np.arange(len(self.tokens)), -(-len(self.tokens) // width)):
            keys = np.concatenate([carried, nodes])
            is_ancestor = (keys <= nodes[:, None]) & (nodes[:, None] < self.subtree_end[keys])
            distance = np.where(is_ancestor, self.depth[nodes, None] - self.depth[keys], -1)
            carry = self.subtree_end[keys] > nodes[-1] + 1
            prompts = np.flatnonzero((nodes[0] <= last_nodes) & (last_nodes <= nodes[-1]))
            yield Chunk(self.tokens[nodes], self.depth[nodes], distance, carry, prompts, last_nodes[prompts] - nodes[0])
            carried = keys[carry]

    def alone(self) -> Iterator[Chunk]:
        """Each distinct prompt whole, in a chunk of its own."""
        last_nodes = np.array([path[-1] for path in self.paths])
        for last in np.unique(last_nodes):
            prompts = np.flatnonzero(last_nodes == last)
            path = self.paths[prompts[0]]
            at, carry = np.arange(len(path)), np.zeros(len(path), dtype=bool)
            yield Chunk(self.tokens[path], at, at[:, None] - at, carry, prompts, np.full(len(prompts), at[-1]))
