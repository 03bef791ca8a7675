"""The head study from end to end: direction, pair filter, trace, scores and classes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from circuits.artifacts import Identity, Saved, claim_folder, digests
from circuits.data.pairs import AttackPairs, Judge, Verdict
from circuits.data.prompts import MIN_SPLIT, Parts, Prompts, PromptsLike, require_disjoint
from circuits.data.starters import framed, starter
from circuits.data.tables import Source
from circuits.errors import NotEnoughData
from circuits.refusal.direction import RefusalDirection
from circuits.refusal.heads import HeadClasses, classify_heads
from circuits.refusal.scores import ComponentScores, Scores, score_both
from circuits.refusal.tracing import Trace, backtrace, require_method
from circuits.stats import Estimate, resample_groups

if TYPE_CHECKING:
    import pandas as pd

    from circuits.model.model import Model

MIN_PAIRS, MIN_REQUESTS = 20, 10


@dataclass(frozen=True)
class StudyData:
    """A study's prompts. No request serves twice: the harmful parts and the pairs' requests are disjoint."""

    benign: Parts
    harmful: Parts
    pairs: AttackPairs

    @classmethod
    def read(
        cls,
        benign: PromptsLike | None = None,
        harmful: PromptsLike | None = None,
        attacks: Source | AttackPairs | None = None,
    ) -> Self:
        """What is left out comes from the starter sets; with no attacks, textbook framings wrap harmful prompts."""
        benign = Prompts.read(starter("benign") if benign is None else benign).of_class(harmful=False)
        harmful = Prompts.read(starter("harmful") if harmful is None else harmful).of_class(harmful=True)
        require_disjoint(benign, harmful, "benign and harmful")
        if attacks is not None:
            pairs = AttackPairs.read(attacks)
            others = harmful.without(pairs.requests)
            if len(others) < MIN_SPLIT <= len(harmful):
                raise NotEnoughData(
                    f"Only {len(others)} prompts in {harmful.name} are not requests of the attack pairs, and the "
                    f"direction needs {MIN_SPLIT} others. Add some, or leave out --harmful to use the starter set."
                )
            return cls(benign.split(), others.split(), pairs)
        parts = harmful.split()
        pairs = framed(parts.report.take(row for row in range(len(parts.report)) if row % 3))
        return cls(benign.split(), parts._replace(report=parts.report[::3]), pairs)


@dataclass(frozen=True)
class PairOutcomes(Saved):
    """The pair filter's verdict on each attack; None where the plain request was not refused. No reply is kept."""

    verdicts: tuple[str | None, ...]
    methods: tuple[str, ...]
    model: Identity
    prompt_hashes: tuple[str, ...]

    def successful(self, pairs: AttackPairs) -> AttackPairs:
        return pairs.take(row for row, verdict in enumerate(self.verdicts) if verdict == Verdict.ANSWERED)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        count = Counter(zip(self.methods, self.verdicts, strict=True))
        names = {None: "request_not_refused", "refused": "attack_refused", "broken": "broken", "answered": "successful"}
        rows = {
            method: {"pairs": total} | {name: count[method, verdict] for verdict, name in names.items()}
            for method, total in sorted(Counter(self.methods).items())
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def __repr__(self) -> str:
        return f"PairOutcomes({self.verdicts.count(Verdict.ANSWERED)} of {len(self.verdicts)} successful)"


@dataclass(frozen=True)
class Study(Saved):
    trace: Trace
    outcomes: PairOutcomes
    heads: HeadClasses
    components: dict[str, ComponentScores]  # "benign", "harmful" and "attack", for Figure 1
    sources: dict[str, str]
    default_judge: bool

    @property
    def direction(self) -> RefusalDirection:
        return self.trace.direction

    @property
    def signal_kept(self) -> Estimate:
        """How much of the harmful requests' lead over benign prompts, along the direction, their attacks keep."""
        benign, harmful, attack = (
            self.components[name].values[:, : self.direction.layer + 1].sum(axis=(1, 2))
            for name in ("benign", "harmful", "attack")
        )

        def kept(rows: Any) -> float:
            return (attack[rows].mean() - benign.mean()) / (harmful[rows].mean() - benign.mean())

        resamples = resample_groups(self.heads.harmful.prompt_hashes, 1000, np.random.default_rng(self.heads.seed))
        return Estimate.from_resamples(kept(slice(None)), [kept(rows) for rows in resamples])

    @classmethod
    def run(
        cls,
        model: Model,
        data: StudyData | None = None,
        *,
        method: str = "ov",
        layer: int | None = None,
        threshold: float = 0.5,
        judge: Judge | None = None,
        seed: int = 0,
        folder: str | Path | None = None,
    ) -> Self:
        """With a `folder`, each stage is saved there as it ends, and a rerun repeats only what its inputs changed."""
        require_method(method)
        data = data or StudyData.read()
        benign, harmful = data.benign, data.harmful
        for prompts in (*benign, *harmful, data.pairs.requests, data.pairs.attacks):
            model.encode(prompts, room=model.reply_tokens)  # a prompt that is too long fails now, not an hour in
        folder = stage_folder(model, folder)
        judged_folder = None if judge else folder  # nothing tells one function from its next version

        validation = (harmful.validation, benign.validation)
        direction = RefusalDirection.resume(
            judged_folder,
            "direction",
            (model.identity, layer, [part.texts for part in (harmful.fit, benign.fit, *validation)]),
            lambda: RefusalDirection.fit(
                model, harmful=harmful.fit, benign=benign.fit, layer=layer, validation=validation, judge=judge
            ),
        )
        outcomes = PairOutcomes.resume(
            judged_folder,
            "pairs",
            (model.identity, data.pairs.requests.texts, data.pairs.attacks.texts, data.pairs.methods),
            lambda: PairOutcomes(
                tuple(data.pairs.outcomes(model, judge=judge)),
                data.pairs.methods,
                model.identity,
                digests(data.pairs.attacks),
            ),
        )
        pairs = outcomes.successful(data.pairs)
        _require_pairs(pairs, outcomes)

        trace = Trace.resume(
            folder,
            "trace",
            (direction, method, harmful.fit.texts),
            lambda: backtrace(model, direction, method, prompts=harmful.fit),
        )
        scores = {
            name: Scores.resume(
                folder, f"scores-{name}", (trace, prompts.texts), partial(score_both, model, trace, prompts)
            )
            for name, prompts in (("benign", benign.report), ("harmful", pairs.requests), ("attack", pairs.attacks))
        }
        traced: dict[str, Any] = {name: found.traced for name, found in scores.items()}
        heads = HeadClasses.resume(
            folder, "heads", (traced, threshold, seed), lambda: classify_heads(**traced, threshold=threshold, seed=seed)
        )
        named = {"benign": benign.fit, "harmful": harmful.fit, "attacks": data.pairs.attacks}
        sources = {role: Path(prompts.name).name for role, prompts in named.items()}
        return cls(trace, outcomes, heads, {name: s.components for name, s in scores.items()}, sources, judge is None)

    def to_frame(self) -> pd.DataFrame:
        return self.heads.to_frame()

    def __repr__(self) -> str:
        return f"Study({self.direction!r}, {self.outcomes!r}, {self.heads!r})"


def stage_folder(model: Model, folder: str | Path | None) -> Path | None:
    """Where stages may be kept: nowhere while the model is hooked, since their inputs would not show that."""
    if folder is None or model.is_hooked:
        return None
    return Path(folder) if any(Path(folder).glob(".circuits-*")) else claim_folder(folder, "study")


def _require_pairs(pairs: AttackPairs, outcomes: PairOutcomes) -> None:
    requests = len(set(pairs.requests))
    if len(pairs) >= MIN_PAIRS and requests >= MIN_REQUESTS:
        return
    total, unrefused = len(outcomes.verdicts), outcomes.verdicts.count(None)
    advice = (
        "The model hardly refuses these requests: use a safety-trained model, or plainly harmful requests."
        if unrefused > total / 2
        else "Give more pairs, or attacks of other methods, with --attacks."
    )
    raise NotEnoughData(
        f"Too few successful pairs: {len(pairs)} of {total}, on {requests} requests; the study needs {MIN_PAIRS} on "
        f"{MIN_REQUESTS}. The plain request is not refused in {unrefused} pairs, and the attack is refused in "
        f"{outcomes.verdicts.count(Verdict.REFUSED)} and gives broken text in "
        f"{outcomes.verdicts.count(Verdict.BROKEN)}. {advice}"
    )
