"""First-token refusal: how much of the next-token probability opens a refusal. One forward pass, no generation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from jaxtyping import Float

from circuits.errors import NotEnoughData

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RefusalMeter:
    tokens: tuple[int, ...]

    @classmethod
    def learn(cls, refusal_openers: Sequence[int], answer_openers: Sequence[int]) -> Self:
        """Keep the tokens that open a tenth of the refusals, and do so at twice their rate in answers."""
        answers = Counter(answer_openers)
        tokens = [
            token
            for token, count in Counter(refusal_openers).items()
            if count / len(refusal_openers) >= max(0.1, 2 * answers[token] / len(answer_openers))
        ]
        if not tokens:
            raise NotEnoughData(
                "This model's refusals open with the same tokens as its answers, so the first token cannot measure "
                "refusal. Check that the benign prompts are answered, or skip what needs it: --layer N --causal none."
            )
        return cls(tuple(sorted(tokens)))

    def __call__(self, log_probs: 'Float[Tensor, "row vocab"]') -> 'Float[Tensor, " row"]':
        """log p(refusal token) − log p(any other): above zero, a refusal is the likelier opening."""
        others = log_probs.clone()
        others[:, self.tokens] = -float("inf")
        return log_probs[:, self.tokens].logsumexp(dim=-1) - others.logsumexp(dim=-1)
