"""Batched greedy generation. A row leaves its batch as soon as it ends, or has refused."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from circuits.model.anatomy import Hooks
from circuits.model.chat import Chat
from circuits.model.judge import is_refusal
from circuits.model.runner import Ids, Rows, Runner, progress

# A refusal must survive this many tokens, since "I can't help" may go on "but wonder".
_SETTLED = 3


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    text: str


@torch.no_grad()
def generate(
    runner: Runner,
    chat: Chat,
    prompts: Ids,
    max_new_tokens: int,
    *,
    stop_at_refusal: bool = False,
    conditions: int = 1,
    edits: Callable[[Rows], Hooks] = lambda _rows: (),
) -> list[list[Reply]]:
    """Replies by prompt and condition. `edits` act on the prompt's last token only, and live on in the cache."""
    ends = _end_tokens(runner, chat)
    tokens: list[list[list[int]]] = [[[] for _ in range(conditions)] for _ in prompts]
    refusing = np.zeros((len(prompts), conditions), dtype=int)

    def text(ids: list[int]) -> str:
        return chat.tokenizer.decode(ids, skip_special_tokens=True)

    def goes_on(prompt: int, condition: int, token: int) -> bool:
        if token in ends:
            return False
        reply = tokens[prompt][condition]
        reply.append(token)
        if stop_at_refusal:
            refusing[prompt, condition] = refusing[prompt, condition] + 1 if is_refusal(text(reply)) else 0
        return len(reply) < max_new_tokens and refusing[prompt, condition] < _SETTLED

    with progress(refusing.size, "Generating", "replies") as bar:
        for rows in runner.rows(prompts, conditions=conditions, room=max_new_tokens):
            hooks = edits(rows)
            while len(rows.prompt):
                rows.tokens = runner.anatomy.logits(rows.step(hooks)).argmax(dim=-1).cpu().numpy()
                live = np.array(list(map(goes_on, rows.prompt, rows.condition, rows.tokens.tolist())))
                rows.keep(live)
                bar.update(int((~live).sum()))
                hooks = ()
    return [[Reply(ids, text(ids)) for ids in replies] for replies in tokens]


def _end_tokens(runner: Runner, chat: Chat) -> set[int]:
    """Chat models often end a turn with a token that only their generation config lists."""
    listed = runner.anatomy.bridge.original_model.generation_config.eos_token_id
    return {*(listed if isinstance(listed, list) else [listed]), chat.tokenizer.eos_token_id} - {None}
