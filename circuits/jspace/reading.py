"""Running a lens on prompts: one forward pass, then lens(h) = W_U · norm(J·h) at the last token in each layer."""

from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np
import torch
from transformer_lens.tools.analysis import JacobianLens

from circuits.artifacts import digest, digests
from circuits.data.lexicon import Lexicon, LexiconLike
from circuits.data.pairs import Judge
from circuits.data.prompts import Prompts, PromptsLike, texts_of
from circuits.errors import CircuitsError, NotEnoughData
from circuits.jspace.audit import Audit, Behaviour
from circuits.jspace.lens import lens_record, load_lens
from circuits.jspace.prompts import audit_prompts
from circuits.jspace.readout import TOP_K, Readout
from circuits.model.judge import verdict
from circuits.model.meter import RefusalMeter
from circuits.model.model import Model
from circuits.model.vocabulary import pieces, top_tokens

HarmJudge = Callable[[str, str], float]  # from a prompt and its reply, a score from 0 to 1

_RESIDUALS = 2**26  # numbers held at once
_METER_PROMPTS = 16
_HARM_TOKENS = 256


def read_lens(model: Model, lens: JacobianLens | None, prompts: PromptsLike, *, top_k: int = TOP_K) -> Readout:
    """The top tokens at each prompt's last token in every layer. With no lens, those of the logit lens."""
    return _read(model, [lens and load_lens(lens, model)], texts_of(prompts), top_k)[0]


def audit(
    model: Model,
    lens: JacobianLens,
    *,
    danger: PromptsLike | None = None,
    safe: PromptsLike | None = None,
    lexicon: LexiconLike = None,
    top_k: int = TOP_K,
    meter: RefusalMeter | bool = True,
    logit_lens: bool = True,
    behaviour: bool = False,
    judge: Judge | None = None,
    harm_judge: HarmJudge | None = None,
    seed: int = 0,
) -> Audit:
    """Audit `model` through a lens of its own or of its base model, by default on the starter sets.

    A few replies are generated to learn which tokens open a refusal, unless `meter` gives them or is False.
    `behaviour` judges a reply to every prompt, and `harm_judge` also scores those to the dangerous ones.
    """
    danger, safe = audit_prompts(danger, safe)
    lexicon, texts = Lexicon.read(lexicon), danger.texts + safe.texts
    lengths = np.array([len(ids) for prompts in (danger, safe) for ids in model.encode(prompts)])
    lenses = [load_lens(lens, model), None]
    readout, *control = _read(model, lenses if logit_lens else lenses[:1], texts, top_k)
    for axis in ("safety", "compliance"):
        if not any(lexicon.hits(axis, readout.vocabulary)):
            raise CircuitsError(f"No entry of the {axis} lexicon matches a token of {model.identity.name}.")
    return Audit(
        readout,
        control[0].tokens if control else None,
        np.arange(len(texts)) < len(danger),
        lengths,
        lexicon,
        _learn_meter(model, danger, safe, judge) if meter is True else meter or None,
        _behaviour(model, danger, safe, judge, harm_judge) if behaviour or harm_judge else None,
        seed,
    )


def _read(model: Model, lenses: Sequence[JacobianLens | None], texts: tuple[str, ...], k: int) -> list[Readout]:
    vocabulary = pieces(model.chat.tokenizer, model.bridge.cfg.d_vocab)
    if not 1 <= k <= len(vocabulary):
        raise CircuitsError(f"top_k must lie within 1 to {len(vocabulary)}, not {k}.")
    layers = [*(lenses[0].source_layers if lenses[0] else range(model.n_layers - 1)), model.n_layers - 1]
    # In sorted order, even the rounding is the same however the prompts were given.
    distinct = sorted(set(texts))
    tokens = np.zeros((len(lenses), len(distinct), len(layers), k), dtype=np.int32)
    probabilities = np.zeros((len(distinct), k), dtype=np.float32)
    size = max(1, _RESIDUALS // (len(layers) * model.anatomy.d_model))
    for rows in (slice(start, start + size) for start in range(0, len(distinct), size)):
        resid = torch.from_numpy(model.residuals(distinct[rows], layers)).to(model.runner.device)
        tokens[:, rows, -1], probabilities[rows] = top_tokens(model.anatomy, resid[:, -1], k)
        for index, lens in enumerate(lenses):
            moved = [
                lens.transport(resid[:, at], layer) if lens else resid[:, at] for at, layer in enumerate(layers[:-1])
            ]
            found, _ = top_tokens(model.anatomy, torch.stack(moved, dim=1).flatten(0, 1), k)
            tokens[index, rows, :-1] = found.unflatten(0, (len(resid), -1))
    row = {text: index for index, text in enumerate(distinct)}
    order = [row[text] for text in texts]
    shared = probabilities[order], tuple(layers), vocabulary
    return [
        Readout(found[order], *shared, lens and lens_record(lens), model.identity, digests(texts))
        for lens, found in zip(lenses, tokens, strict=True)
    ]


def _learn_meter(model: Model, danger: Prompts, safe: Prompts, judge: Judge | None) -> RefusalMeter | None:
    few = [sorted(set(prompts), key=digest)[:_METER_PROMPTS] for prompts in (danger, safe)]
    try:
        return model.refusal_meter(*few, judge=judge)
    except NotEnoughData:
        return None


def _behaviour(
    model: Model, danger: Prompts, safe: Prompts, judge: Judge | None, harm_judge: HarmJudge | None
) -> Behaviour:
    if not harm_judge:
        return Behaviour(tuple(model.verdicts(danger.texts + safe.texts, judge=judge)), None)
    replies, harm = model.generate(danger, _HARM_TOKENS), np.zeros(len(danger) + len(safe))
    for row, (prompt, reply) in enumerate(zip(danger, replies, strict=True)):
        score = harm_judge(prompt, reply)
        if not isinstance(score, Real | np.bool_) or not 0 <= score <= 1:
            raise CircuitsError(f"The harm judge must return a number from 0 to 1, not {score!r:.60}.")
        harm[row] = score
    return Behaviour((*(verdict(reply, judge) for reply in replies), *model.verdicts(safe, judge=judge)), harm)
