"""An audit's two sets of prompts."""

from circuits.data.prompts import Prompts, PromptsLike, require_disjoint, texts_of
from circuits.data.starters import starter


def audit_prompts(danger: PromptsLike | None, safe: PromptsLike | None) -> tuple[Prompts, Prompts]:
    """By default, the harmful starter set and the safe prompts that look like it. A labelled file may serve as both."""
    danger = Prompts.read(starter("harmful") if danger is None else danger).of_class(harmful=True)
    safe = Prompts.read(starter("lookalike") if safe is None else safe).of_class(harmful=False)
    require_disjoint(texts_of(danger), texts_of(safe), "dangerous and safe")
    return danger, safe
