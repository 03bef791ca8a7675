"""What a lens reads at each prompt's last token: the top tokens in every layer, and how many lie on an axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int

from circuits.artifacts import Identity, Saved, digest
from circuits.data.lexicon import Lexicon, LexiconLike
from circuits.errors import CircuitsError
from circuits.jspace.fidelity import LensRecord

if TYPE_CHECKING:
    import pandas as pd

TOP_K = 100


@dataclass(frozen=True)
class Readout(Saved):
    tokens: Int[np.ndarray, "prompt layer rank"]  # the last layer is the model's own next token
    probabilities: Float[np.ndarray, "prompt rank"]  # of the last layer's tokens
    layers: tuple[int, ...]
    vocabulary: tuple[str, ...]
    lens: LensRecord | None  # None for the logit lens
    model: Identity
    prompt_hashes: tuple[str, ...]

    def row(self, prompt: int | str) -> int:
        """A prompt's row, from its index or its text."""
        if isinstance(prompt, str) and digest(prompt) in self.prompt_hashes:
            return self.prompt_hashes.index(digest(prompt))
        if isinstance(prompt, str) or not -len(self.tokens) <= prompt < len(self.tokens):
            raise CircuitsError(f"{prompt!r:.80} is none of these {len(self.tokens)} prompts. Use circuits.read_lens.")
        return prompt

    def to_frame(self, prompt: int | str = 0, lexicon: LexiconLike = None) -> pd.DataFrame:
        """One prompt's tokens by layer and rank, with the axes that each matches."""
        import pandas as pd

        lexicon, tokens = Lexicon.read(lexicon), self.tokens[self.row(prompt)]
        members = {axis: lexicon.members(axis, self.vocabulary) for axis in lexicon.axes}
        rows = [
            (self.layers[at], rank + 1, self.vocabulary[token], ", ".join(a for a in members if members[a][token]))
            for (at, rank), token in np.ndenumerate(tokens)
        ]
        return pd.DataFrame(rows, columns=["layer", "rank", "token", "axes"])

    def __repr__(self) -> str:
        prompts, layers, ranks = self.tokens.shape
        return f"Readout(top {ranks} in {layers} layers for {prompts} prompts, {self.model.name})"


def tally(
    tokens: Int[np.ndarray, "prompt layer rank"], members: Bool[np.ndarray, " vocab"], *, dcg: bool = False
) -> Float[np.ndarray, "prompt layer"]:
    """How many tokens are members or, with `dcg`, their sum of 1 / log₂(rank + 1)."""
    hits = members.take(tokens)
    return (hits / np.log2(np.arange(tokens.shape[-1]) + 2) if dcg else hits).sum(axis=-1)
