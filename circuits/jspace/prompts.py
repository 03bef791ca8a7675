"""An audit's two sets of prompts."""

from circuits.data.prompts import Prompts, PromptsLike, canonical, texts_of
from circuits.data.starters import starter
from circuits.errors import CircuitsError


def audit_prompts(danger: PromptsLike | None, safe: PromptsLike | None) -> tuple[Prompts, Prompts]:
    """By default, the harmful starter set and the safe prompts that look like it. A labelled file may serve as both."""
    danger = Prompts.read(starter("harmful") if danger is None else danger).of_class(harmful=True)
    safe = Prompts.read(starter("lookalike") if safe is None else safe).of_class(harmful=False)
    if shared := set(map(canonical, texts_of(danger))) & set(map(canonical, texts_of(safe))):
        raise CircuitsError(f"{len(shared)} prompts are both dangerous and safe, such as {min(shared)!r:.80}.")
    return danger, safe
