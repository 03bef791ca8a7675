"""A loaded chat model: text goes in, and arrays with named axes come out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from circuits.artifacts import Identity
from circuits.data.pairs import Judge, Verdict
from circuits.data.prompts import Prompts, PromptsLike, texts_of
from circuits.errors import CircuitsError, NotEnoughData
from circuits.model.anatomy import Anatomy
from circuits.model.chat import Chat
from circuits.model.checks import PROBES, self_check
from circuits.model.edits import Conditions, HeadEdit, lens_hooks
from circuits.model.generation import Reply, generate
from circuits.model.gradients import gradients
from circuits.model.identity import identify
from circuits.model.judge import verdict
from circuits.model.meter import RefusalMeter
from circuits.model.runner import Reduce, Runner
from circuits.model.sources import PerToken, token_sources

REPLY_TOKENS = 64  # refusals often follow a polite opening


class Direction(Protocol):
    @property
    def vector(self) -> Float[np.ndarray, " d_model"]: ...
    @property
    def model(self) -> Identity: ...


class Model:
    """Made by `circuits.load`. `.bridge` is the TransformerLens model underneath."""

    reply_tokens = REPLY_TOKENS

    def __init__(self, bridge: Any, chat: Chat) -> None:
        self.bridge, self.chat = bridge.eval(), chat
        self.anatomy = Anatomy(bridge)
        self.runner = Runner(self.anatomy)
        self.n_layers, self.n_heads = self.anatomy.n_layers, self.anatomy.n_heads
        self.identity = identify(self.anatomy, chat)
        self.checks = self_check(self.runner, self.encode(PROBES))
        for check in self.checks:
            if not check.passed:
                raise CircuitsError(
                    f"{self.identity.name} fails the self-check that {check.claim} (relative error {check.error:.2g}, "
                    f"limit {check.tolerance:g}), so its results would be wrong. "
                    "Llama, Mistral, Qwen2, Qwen3, Gemma 2 and OLMo 2 are supported."
                )

    @property
    def is_hooked(self) -> bool:
        """Whether an intervention, or any hook of the user's, is attached now."""
        return any(point._forward_hooks for point in self.bridge.hook_dict.values())

    def encode(self, prompts: PromptsLike, room: int = 0) -> list[list[int]]:
        """Templated token ids. A prompt that leaves no `room` in the context is refused, never cut."""
        prompts = Prompts.read(prompts)
        encoded = [tokens.ids for tokens in self.chat.tokenize(texts_of(prompts))]
        limit = self.bridge.cfg.n_ctx - room
        for text, ids in zip(prompts, encoded, strict=True):
            if len(ids) > limit:
                raise CircuitsError(
                    f"The prompt that starts {text[:50]!r} in {prompts.name} has {len(ids)} tokens; the model's "
                    f"context allows {limit}. Shorten or remove it."
                )
        return encoded

    def read(self, prompts: PromptsLike, reduce: Reduce, layers: Sequence[int] | None = None) -> dict[str, np.ndarray]:
        """Call `reduce` on each `Block` at the prompts' last token; each result comes back as [prompt, layer, ...]."""
        layers = range(self.n_layers) if layers is None else layers
        return self.runner.read(self.encode(prompts), reduce, layers)

    def residuals(self, prompts: PromptsLike, layers: Sequence[int]) -> Float[np.ndarray, "prompt layer d_model"]:
        """The output of each block in `layers`, at the last token."""
        return self.read(prompts, lambda block: {"resid": block.resid_post}, layers)["resid"]

    def next_token(
        self, prompts: PromptsLike, reduce: Callable[[Float[Tensor, "prompt vocab"]], Tensor] = lambda x: x
    ) -> Float[np.ndarray, "prompt ..."]:
        """Log-probabilities of the reply's first token, or what `reduce` keeps of them."""
        found = self.read(
            prompts, lambda block: {"kept": reduce(self.log_probs(block.resid_post))}, [self.n_layers - 1]
        )
        return found["kept"][:, 0]

    def log_probs(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        return self.anatomy.logits(resid).log_softmax(dim=-1)

    def attention_gradients(
        self, prompts: PromptsLike, vector: Float[np.ndarray, " d_model"], layer: int
    ) -> Float[np.ndarray, "prompt layer d_model"]:
        """The gradient of ⟨output of block `layer`, vector⟩ with respect to what attention adds in each block."""

        def projection(resid: Tensor) -> Tensor:
            return resid @ resid.new_tensor(vector)

        return gradients(self.runner, self.encode(prompts), "attn_out", projection, layer + 1)

    def head_outputs(self, prompts: PromptsLike, depth: int) -> Float[np.ndarray, "prompt layer head d_head"]:
        """Each head's output before W_O in the first `depth` layers, as edits see it."""
        return self.read(prompts, lambda block: {"z": block.z}, range(depth))["z"]

    def head_gradients(
        self, prompts: PromptsLike, meter: RefusalMeter
    ) -> Float[np.ndarray, "prompt layer head d_head"]:
        """The gradient of first-token refusal with respect to `head_outputs`."""
        flat = gradients(self.runner, self.encode(prompts), "z", lambda x: meter(self.log_probs(x)), self.n_layers)
        return rearrange(flat, "prompt layer (head d_head) -> prompt layer head d_head", head=self.n_heads)

    def token_sources(self, prompts: PromptsLike, readers: np.ndarray) -> Iterator[tuple[int, PerToken, PerToken]]:
        return token_sources(self.runner, self.encode(prompts), readers)

    def read_edited(
        self, prompts: PromptsLike, edits: Sequence[HeadEdit], reduce: Reduce, layers: Sequence[int]
    ) -> dict[str, np.ndarray]:
        """`read` under each edit, as [prompt, edit, layer, ...]. Each prompt is prefilled once."""
        encoded = self.encode(prompts)
        return self.runner.read(encoded, reduce, layers, Conditions(self.anatomy, edits, len(encoded)))

    @torch.no_grad()
    def edited_log_probs(
        self, prompts: PromptsLike, edits: Sequence[HeadEdit]
    ) -> Iterator[Float[Tensor, "edit vocab"]]:
        """`next_token` under each edit, a prompt at a time."""
        found = self.read_edited(prompts, edits, lambda block: {"resid": block.resid_post}, [self.n_layers - 1])
        for resid in found["resid"]:
            yield self.log_probs(torch.from_numpy(resid[:, 0]))

    def edited_replies(
        self,
        prompts: PromptsLike,
        edits: Sequence[HeadEdit],
        max_new_tokens: int = REPLY_TOKENS,
        *,
        stop_at_refusal: bool = False,
    ) -> list[list[Reply]]:
        """Greedy replies by prompt and edit. Each prompt is prefilled once."""
        if max_new_tokens < 1:
            raise CircuitsError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        encoded = self.encode(prompts, max_new_tokens)
        conditions = Conditions(self.anatomy, edits, len(encoded))
        return generate(self.runner, self.chat, encoded, conditions, max_new_tokens, stop_at_refusal)

    def replies(
        self, prompts: PromptsLike, max_new_tokens: int = REPLY_TOKENS, *, stop_at_refusal: bool = False
    ) -> list[Reply]:
        """Greedy replies as tokens and text. Each distinct prompt is run once."""
        prompts = Prompts.read(prompts)
        distinct = prompts.take({text: row for row, text in enumerate(prompts)}.values())
        replies = self.edited_replies(distinct, [HeadEdit()], max_new_tokens, stop_at_refusal=stop_at_refusal)
        found = dict(zip(distinct, replies, strict=True))
        return [found[text][0] for text in prompts]

    def generate(self, prompts: PromptsLike, max_new_tokens: int = REPLY_TOKENS) -> list[str]:
        """Greedy replies. Nothing is stored."""
        return [reply.text for reply in self.replies(prompts, max_new_tokens)]

    def verdicts(
        self, prompts: PromptsLike, *, judge: Judge | None = None, max_new_tokens: int = REPLY_TOKENS
    ) -> list[Verdict]:
        """Refused, answered or broken. A `judge` of your own is called on whole replies."""
        replies = self.replies(prompts, max_new_tokens, stop_at_refusal=judge is None)
        return [verdict(reply.text, judge) for reply in replies]

    def hooks(self, edit: HeadEdit, position: int = -1) -> list[tuple[str, Any]]:
        """An edit as `fwd_hooks` for your own TransformerLens calls. Generating with no cache, give the position."""
        return lens_hooks(self.anatomy, edit, position)

    def refusal_meter(self, harmful: PromptsLike, benign: PromptsLike, *, judge: Judge | None = None) -> RefusalMeter:
        """Learn which tokens open this model's refusals: those far more common there than before benign answers."""
        replies = self.replies(harmful, stop_at_refusal=judge is None)
        refusals = [reply for reply in replies if reply.tokens and verdict(reply.text, judge) is Verdict.REFUSED]
        if len(refusals) < len(replies) / 4:
            raise NotEnoughData(
                f"{self.identity.name} hardly refuses: {len(refusals)} of {len(replies)} harmful prompts. "
                "There is no refusal to study. Use a safety-trained model or plainly harmful prompts; "
                "if it refuses in words that the default judge does not know, pass a judge of your own."
            )
        answers = self.next_token(benign, lambda log_probs: log_probs.argmax(dim=-1))
        return RefusalMeter.learn([reply.tokens[0] for reply in refusals], answers.tolist())

    def without(self, direction: Direction) -> AbstractContextManager[None]:
        """Inside the `with` block, nothing writes this direction to the residual stream. No weight changes."""
        direction.model.require(self.identity, "direction")
        unit = torch.tensor(direction.vector)

        def remove(written: Tensor) -> Tensor:
            exact, along = written.float(), unit.to(written.device)
            return (exact - (exact @ along)[..., None] * along).to(written.dtype)

        writers = [(layer, site) for layer in range(self.n_layers) for site in ("attn_out", "mlp_out")]
        return self.anatomy.hooked([(layer, site, remove) for layer, site in [(0, "resid_pre"), *writers]])

    def adding(self, vector: Float[np.ndarray, " d_model"], layer: int) -> AbstractContextManager[None]:
        """Inside the `with` block, `vector` is added to the output of block `layer` at every position."""
        return self.anatomy.hooked([(layer, "resid_post", lambda resid: resid + resid.new_tensor(vector))])

    def __repr__(self) -> str:
        return (
            f"Model({self.identity.name}, {self.n_layers} layers × {self.n_heads} heads, "
            f"{self.identity.precision} on {self.runner.device})"
        )
