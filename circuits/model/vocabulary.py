"""From vectors in the last block's output space to tokens."""

from functools import lru_cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.errors import CircuitsError
from circuits.model.anatomy import Anatomy

_LOGITS = 2**24  # held at once
_GROUP = 32


@lru_cache(maxsize=1)
def pieces(tokenizer: Any, size: int) -> tuple[str, ...]:
    """The text of every row of the unembedding; empty for the rows that only pad it."""
    return tuple(tokenizer.backend_tokenizer.decode_batch([[i] for i in range(size)], skip_special_tokens=False))


@torch.no_grad()
def top_tokens(
    anatomy: Anatomy, resid: Float[Tensor, "row d_model"], k: int
) -> tuple[Int[Tensor, "row k"], Float[Tensor, "row k"]]:
    """The k likeliest tokens and their probabilities."""
    tokens, probabilities = [], []
    for rows in resid.split(max(1, _LOGITS // anatomy.bridge.cfg.d_vocab)):
        logits = anatomy.logits(rows)
        tokens.append(top_k(logits, k))
        probabilities.append(logits.softmax(dim=-1).gather(1, tokens[-1]))
    if not (found := torch.cat(probabilities)).isfinite().all():
        raise CircuitsError("The logits hold NaN or infinity. Load the model in bfloat16 or float32.")
    return torch.cat(tokens).int().cpu(), found.cpu()


def top_k(logits: Float[Tensor, "row vocab"], k: int) -> Int[Tensor, "row k"]:
    """`torch.topk`'s indices, several times as fast: the top k lie in the k groups with the largest maxima."""
    rows, size = logits.shape
    if (groups := size // _GROUP) <= k:
        return logits.topk(k).indices
    index = torch.arange(size, device=logits.device)
    best = logits[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(dim=1).topk(k, sorted=False).indices
    members = (best[:, None] + groups * index[:_GROUP, None]).flatten(1)
    candidates = torch.cat([members, index[groups * _GROUP :].expand(rows, -1)], dim=1)
    return candidates.gather(1, logits.gather(1, candidates).topk(k).indices)
