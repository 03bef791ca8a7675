"""Telling checkpoints apart by their weights, in one pass over memory."""

import hashlib
import math

import torch
from torch import Tensor

from circuits.artifacts import Identity
from circuits.model.anatomy import Anatomy
from circuits.model.chat import Chat

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identify(anatomy: Anatomy, chat: Chat) -> Identity:
    original = anatomy.bridge.original_model
    embedding = original.get_input_embeddings().weight.detach()[:16384].flatten()  # fine-tunes may append rows
    sums = b"".join(map(_block_sums, original.parameters()))
    return Identity(
        name=str(anatomy.bridge.cfg.model_name),
        architecture=original.config.model_type,
        shape=(anatomy.n_layers, anatomy.n_heads, anatomy.d_model),
        precision=anatomy.precision,
        chat_template=chat.template,
        system_prompt=chat.system_prompt,
        checksum=hashlib.sha256(sums).hexdigest()[:16],
        sketch=tuple(embedding[torch.arange(128) * (len(embedding) - 1) // 127].float().tolist()),
    )


def _block_sums(weight: Tensor) -> bytes:
    """The raw bits, added as wrapping integers: exact, so the same on any device, and far faster than hashing them."""
    bits = weight.data.reshape(math.gcd(weight.numel(), 4096), -1).view(_BITS[weight.itemsize])
    return bits.sum(dim=1, dtype=bits.dtype).cpu().numpy().tobytes()
