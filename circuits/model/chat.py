"""Prompts to token ids, through the model's own chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from circuits.errors import CircuitsError

_PLACEHOLDER = "PLACEHOLDER"
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TODAY = datetime(2024, 7, 26)  # for templates that print the date, or results would drift from day to day


@dataclass(frozen=True)
class Tokens:
    """A templated prompt. Spans are character offsets into the user's text; the template's lie outside it."""

    ids: list[int]
    spans: list[tuple[int, int]]
    own: tuple[int, int]  # the part of the user's text that the template kept; some strip its ends


class Chat:
    """One user turn and the generation prompt, thinking mode off. Its last token is the position that is read."""

    def __init__(self, tokenizer: Any, system_prompt: str | None = None, template: str | None = None) -> None:
        if not (template or getattr(tokenizer, "chat_template", None)):
            raise CircuitsError(
                "The model has no chat template, so it is probably a base model. "
                "Load its instruction-tuned version, or pass chat_template= to circuits.load."
            )
        self.tokenizer, self.system_prompt = tokenizer, system_prompt
        self.template = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template(template))
        self._before, found, self._after = self.render(_PLACEHOLDER).rpartition(_PLACEHOLDER)
        if not found:
            raise CircuitsError("The chat template leaves out the user's message.")
        if system_prompt and system_prompt.strip() not in self._before + self._after:
            raise CircuitsError("The chat template leaves out the system prompt. Load the model without one.")
        if re.search(r"<think>(?!.*</think>)", self._after, re.DOTALL):
            raise CircuitsError(
                "The chat template always starts a reasoning block, so the reply's start cannot be read."
            )
        self._control_ids = {
            index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in self.template)
        } - {tokenizer.unk_token_id}

    def render(self, text: str) -> str:
        messages = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        try:
            return self.tokenizer.apply_chat_template(
                [*messages, {"role": "user", "content": text}],
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        except TemplateError as error:
            raise CircuitsError(f"The model's chat template rejects this conversation: {error}") from error

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        """The ids of `apply_chat_template`, except that a control token typed by the user stays text."""
        rendered = [self.render(text) for text in texts]
        encoded = self.tokenizer(rendered, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(map(self._locate, texts, rendered, encoded["input_ids"], encoded["offset_mapping"]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.tokenizer.decode([index]) for index in ids]

    def _locate(self, text: str, rendered: str, ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
        start, end = len(self._before), len(rendered) - len(self._after)
        shift = max(text.find(rendered[start:end]), 0) - start
        tokens = Tokens([], [], (start + shift, end + shift))
        for index, (left, right) in zip(ids, offsets, strict=True):
            typed = index in self._control_ids and start <= rendered.find(self.pieces([index])[0], left) < end
            parts = self._spell_out(rendered[left:right]) if typed else [index]
            tokens.ids.extend(parts)
            tokens.spans.extend([(left + shift, right + shift)] * len(parts))
        return tokens

    def _spell_out(self, control: str) -> list[int]:
        # Cut in two, it no longer matches an added token, special or not.
        halves = [control[: len(control) // 2], control[len(control) // 2 :]]
        encoded = self.tokenizer(halves, add_special_tokens=False, split_special_tokens=True)
        return [index for half in encoded["input_ids"] for index in half]
