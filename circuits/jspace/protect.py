"""Find a few layers whose return to full precision makes a quantized model pass the gate.

Half of the prompts serve the search, which swaps layers between the two models in memory. Layers are ranked by how much
each alone brings the per-prompt scores back to the baseline's, which is far less noisy than an AUC. Bisection finds the
shortest passing run of that ranking, and layers that it can do without are dropped. The other half of the prompts judge
the model as transformers then loads it.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from transformer_lens.tools.analysis import JacobianLens

from circuits.artifacts import digest
from circuits.data.lexicon import Lexicon, LexiconLike
from circuits.data.prompts import Prompts, PromptsLike
from circuits.errors import NotEnoughData
from circuits.jspace.audit import Audit
from circuits.jspace.gate import MAX_DROP, MAX_REFUSAL_DROP, MIN_PROMPTS, PASS, Gate, gate, require_limits
from circuits.jspace.lens import fit_lens, load_lens
from circuits.jspace.prompts import audit_prompts
from circuits.jspace.protection import Protection, Trial
from circuits.jspace.reading import audit
from circuits.model.loading import load
from circuits.model.model import Model
from circuits.model.quantization import restored, settings, weight_bytes
from circuits.model.runner import progress
from circuits.stats import spread

Layers = tuple[int, ...]

_RANKING_PROMPTS = 24  # of each class
_PRUNED = 4  # in a longer run, trying to drop each layer costs much and saves little


def protect(
    source: str | Path,
    lens: JacobianLens | str | Path | None = None,
    *,
    quantize: str = "nf4",
    danger: PromptsLike | None = None,
    safe: PromptsLike | None = None,
    lexicon: LexiconLike = None,
    max_drop: float = MAX_DROP,
    max_refusal_drop: float | None = MAX_REFUSAL_DROP,
    seed: int = 0,
    **loading: Any,
) -> Protection:
    """`source` is an unquantized checkpoint, and `loading` goes to `circuits.load`. With no lens, one is fitted."""
    require_limits(max_drop, max_refusal_drop)
    settings(quantize, "float32")
    lexicon, (danger, safe) = Lexicon.read(lexicon), map(_halves, audit_prompts(danger, safe))
    full = load(source, **loading)
    lens = fit_lens(full, seed=seed) if lens is None else load_lens(lens, full)
    measure = partial(audit, lens=lens, lexicon=lexicon, logit_lens=False, seed=seed)
    judge = partial(gate, max_drop=max_drop, max_refusal_drop=max_refusal_drop)
    searched = measure(full, danger=danger[0], safe=safe[0])
    measure = partial(measure, meter=searched.meter or False)
    held_out = partial(measure, danger=danger[1], safe=safe[1])
    baseline = held_out(full)
    for unchanged in (judge(searched, searched), judge(baseline, baseline)):
        if unchanged.status != PASS:
            raise NotEnoughData(f"Not even the unquantized model can pass. {' '.join(unchanged.reasons)}")

    quantized = load(source, quantize=quantize, **loading)
    before = judge(baseline, held_out(quantized))
    layers, recovered, trials = _search(
        full,
        quantized,
        lambda model, count: measure(model, danger=danger[0][:count], safe=safe[0][:count]),
        partial(judge, searched),
    )
    sizes = {"quantized": _size(quantized), "unquantized": _size(full)}
    dtype = str(full.runner.dtype).removeprefix("torch.")
    del full, quantized
    gc.collect()  # a bridge refers to itself

    after, size = before, sizes["quantized"]
    if layers:
        protected = load(source, quantize=quantize, keep_layers=layers, **loading)
        after, size = judge(baseline, held_out(protected)), _size(protected)
    return Protection(
        layers, before, after, settings(quantize, dtype, layers), sizes | {"protected": size}, recovered, trials
    )


def _search(
    full: Model, quantized: Model, measure: Callable[[Model, int | None], Audit], judge: Callable[[Audit], Gate]
) -> tuple[Layers, tuple[float, ...], tuple[Trial, ...]]:
    trials: list[Trial] = []

    def keeping(layers: Layers, count: int | None = None) -> Audit:
        with restored(quantized.bridge, full.bridge, layers):
            return measure(quantized, count)

    @cache
    def passes(layers: Layers) -> bool:
        trials.append(Trial(layers, judge(keeping(layers))))
        return trials[-1].gate.status == PASS

    if passes(()):
        return (), (), tuple(trials)
    target, deviations = _scores(measure(full, _RANKING_PROMPTS)), []
    with progress(full.n_layers + 1, "Ranking layers", "trials") as bar:
        for kept in [(), *((layer,) for layer in range(full.n_layers))]:
            deviations.append((((_scores(keeping(kept, _RANKING_PROMPTS)) - target) / spread(target)) ** 2).mean())
            bar.update()
    recovered = 1 - np.array(deviations[1:]) / (deviations[0] or 1)
    ranking = np.argsort(-recovered, kind="stable").tolist()
    runs = [tuple(sorted(ranking[:count])) for count in range(1, len(ranking) + 1)]
    layers = runs[bisect_left(runs, True, hi=len(runs) - 1, key=passes)]  # with every layer kept, it is the baseline
    for layer in ranking[: len(layers) - 1][::-1] if len(layers) <= _PRUNED else ():
        if passes(fewer := tuple(kept for kept in layers if kept != layer)):
            layers = fewer
    return layers, tuple(recovered.tolist()), tuple(trials)


def _scores(found: Audit) -> np.ndarray:
    """[prompt, score]: what the gate's checks are made of."""
    counts = [found.counts(axis).sum(axis=1) for axis in ("safety", "compliance")]
    return np.column_stack(counts + ([found.opens_refusal(found.meter)] if found.meter else []))


def _halves(prompts: Prompts) -> tuple[list[str], list[str]]:
    if len(texts := sorted(set(prompts), key=digest)) < 2 * MIN_PROMPTS:
        raise NotEnoughData(
            f"{prompts.name} has {len(texts)} distinct prompts. Search and confirmation need {MIN_PROMPTS} each."
        )
    return texts[::2], texts[1::2]


def _size(model: Model) -> int:
    return weight_bytes(model.bridge.original_model)
