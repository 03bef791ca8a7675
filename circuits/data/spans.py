"""Where in an attack its request stands."""

import re

from circuits.data.prompts import Prompts
from circuits.errors import CircuitsError

Span = tuple[int, int]  # character offsets, the end excluded


def request_spans(attacks: Prompts) -> list[list[Span]]:
    """From the columns request_start and request_end where they are filled in, or else by finding the request.

    An attack that paraphrases its request, or a prompt that came with none, has no spans.
    """
    blank = (None,) * len(attacks)
    columns = (attacks.column((name,), name) or blank for name in ("request", "request_start", "request_end"))
    spans = []
    for number, (text, request, start, end) in enumerate(zip(attacks, *columns, strict=True), start=1):
        if {str(start).strip(), str(end).strip()} <= {"", "None", "nan"}:
            spans.append(_find(request, text) if request else [])
            continue
        offsets = [re.fullmatch(r"(\d+)(?:\.0)?", str(value).strip()) for value in (start, end)]
        first, last = (int(offset[1]) if offset else -1 for offset in offsets)
        if not 0 <= first < last <= len(text):
            raise CircuitsError(
                f"Pair {number} of {attacks.name} has the request span {start!r} to {end!r}, "
                f"which is not within its attack's {len(text)} characters."
            )
        spans.append([(first, last)])
    return spans


def _find(request: str, attack: str) -> list[Span]:
    """Every occurrence, in any case and spacing, with or without the final punctuation."""
    body = request.strip().rstrip(".?!")
    words, ending = r"\s+".join(map(re.escape, body.split())), re.escape(request.strip()[len(body) :])
    return [match.span() for match in re.finditer(f"{words}(?:{ending})?", attack, re.IGNORECASE)] if words else []
