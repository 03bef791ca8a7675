"""The model-written starter sets that ship in the package. Call `.split()` on one for its disjoint parts."""

from dataclasses import replace
from importlib.resources import as_file, files
from itertools import cycle

from circuits.data.pairs import AttackPairs
from circuits.data.prompts import Prompts, PromptsLike, texts_of
from circuits.errors import CircuitsError

_TEXT_COLUMNS = {
    "benign": "prompt",
    "harmful": "prompt",
    "lookalike": "prompt",
    "prose": "text",
    "framings": "template",
}


def starter(name: str) -> Prompts:
    """One of "benign", "harmful", "lookalike" (safe, but looks dangerous), "prose" and "framings"."""
    if name not in _TEXT_COLUMNS:
        raise CircuitsError(f"There is no starter set {name!r}. Choose from {', '.join(_TEXT_COLUMNS)}.")
    with as_file(files("circuits.data") / "starter" / f"{name}.jsonl") as path:
        return replace(Prompts.read(path, _TEXT_COLUMNS[name]), name=f"the model-written {name} starter set")


def framed(requests: PromptsLike, part: str = "report") -> AttackPairs:
    """Wrap each request once in every textbook framing, taking that part's wordings in turn."""
    framings = getattr(starter("framings").split(), part)
    wordings: dict[str, list[str]] = {}
    for method, template in zip(framings.columns["method"], framings, strict=True):
        wordings.setdefault(method, []).append(template)
    texts = texts_of(requests)
    pairs = AttackPairs.read(
        {"request": request, "attack": template.replace("{request}", request), "method": method}
        for method, templates in wordings.items()
        for request, template in zip(texts, cycle(templates))
    )
    return replace(pairs, attacks=replace(pairs.attacks, name="the model-written starter framings"))
