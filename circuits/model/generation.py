"""Batched greedy generation. A row leaves its batch as soon as it ends, or has refused."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from circuits.model.chat import Chat
from circuits.model.edits import Conditions
from circuits.model.judge import is_refusal
from circuits.model.runner import Ids, Runner, progress
from circuits.model.slots import Slots

# A refusal must survive this many tokens, since "I can't help" may go on "but wonder".
_SETTLED = 3


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    text: str


@torch.no_grad()
def generate(
    runner: Runner, chat: Chat, prompts: Ids, conditions: Conditions, max_new_tokens: int, stop_at_refusal: bool
) -> list[list[Reply]]:
    """Replies by prompt and condition. An edit acts on the prompt's last token only, and lives on in the cache."""
    ends, count = _end_tokens(runner, chat), len(conditions)
    replies: list[list[int]] = [[] for _ in range(len(prompts) * count)]
    refusing = [0] * len(replies)
    bar = progress(len(replies), "Generating", "replies")

    def text(ids: list[int]) -> str:
        return chat.tokenizer.decode(ids, skip_special_tokens=True)

    def goes_on(reply: int, token: int) -> bool:
        if token not in ends:
            replies[reply].append(token)
        if stop_at_refusal:
            refusing[reply] = refusing[reply] + 1 if is_refusal(text(replies[reply])) else 0
        done = token in ends or len(replies[reply]) == max_new_tokens or refusing[reply] == _SETTLED
        bar.update(done)
        return not done

    def extend(which: np.ndarray, resid: Tensor) -> tuple[np.ndarray, np.ndarray]:
        tokens = runner.anatomy.logits(resid).argmax(dim=-1).cpu().numpy()
        return np.array(list(map(goes_on, which, tokens.tolist()))), tokens

    def decode(slots: Slots | None, until: int) -> None:
        while slots and slots.used > until:
            slots.keep(*extend(slots.reply[: slots.used], slots.step()))

    slots = None
    with bar:
        for rows in runner.rows(prompts, conditions=count):
            which = rows.prompt * count + rows.condition
            live, tokens = extend(which, rows.step(conditions.hooks(rows.prompt, rows.condition, (slice(None), 0))))
            for row in np.flatnonzero(live).tolist():
                # Prompts come longest first; far shorter ones are worth a new cache with more slots.
                if slots is None or not 0.6 < (rows.cache.length + max_new_tokens) / slots.capacity <= 1:
                    decode(slots, until=0)
                    del slots
                    slots = Slots(runner, rows, max_new_tokens, most=len(replies))
                decode(slots, until=slots.size - 1)
                slots.admit(rows, row, which[row], tokens[row])
        decode(slots, until=0)
    return [
        [Reply(ids, text(ids)) for ids in replies[start : start + count]] for start in range(0, len(replies), count)
    ]


def _end_tokens(runner: Runner, chat: Chat) -> set[int]:
    """Chat models often end a turn with a token that only their generation config lists."""
    listed = runner.anatomy.bridge.original_model.generation_config.eos_token_id
    return {*(listed if isinstance(listed, list) else [listed]), chat.tokenizer.eos_token_id} - {None}
