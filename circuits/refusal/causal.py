"""All causal tests of a study's classes (sections 4.3 and 4.4), on samples that keep the cost known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from circuits.artifacts import Saved, digest, digests
from circuits.data.pairs import Judge
from circuits.errors import CircuitsError
from circuits.model.meter import RefusalMeter
from circuits.refusal.ablation import DOSES, AblationCurve, ablation_curve
from circuits.refusal.attribution import Attribution, attribute
from circuits.refusal.downstream import Downstream, downstream_effect
from circuits.refusal.edits import safe_dose
from circuits.refusal.patch_maps import PatchMap, patch_map
from circuits.refusal.patching import Patching, patch_heads
from circuits.refusal.study import Study, StudyData, stage_folder
from circuits.refusal.tracing import METHODS, Trace, backtrace

if TYPE_CHECKING:
    from circuits.model.model import Model

Result = TypeVar("Result", bound=Saved)


@dataclass(frozen=True)
class Size:
    requests: int
    benign: int
    pairs: int
    map_pairs: int
    judged_seeds: int  # for the controls of dose sweeps and patching


SIZES = {"full": Size(32, 16, 40, 24, 3), "quick": Size(16, 8, 16, 8, 1)}


@dataclass(frozen=True)
class CausalTests(Saved):
    """A test is missing where its class of heads is empty. Dictionaries are by rule, or by the side patched into."""

    size: str
    study_key: str
    curves: dict[str, AblationCurve]  # judged; a quick run has only the last point
    first_token_curves: dict[str, AblationCurve]
    doses: dict[str, AblationCurve]
    patches: dict[str, Patching]
    maps: dict[str, PatchMap]
    downstream: dict[str, Downstream]
    attribution: Attribution

    @classmethod
    def run(
        cls,
        model: Model,
        study: Study,
        data: StudyData | None = None,
        *,
        size: str = "full",
        judge: Judge | None = None,
        seed: int = 0,
        folder: str | Path | None = None,
    ) -> Self:
        """`data` is what the study ran on. With a `folder`, finished tests are saved and reloaded as its stages are."""
        if size not in SIZES:
            raise CircuitsError(f"Unknown size {size!r}. Choose from {', '.join(SIZES)}.")
        data, n, quick = data or StudyData.read(), SIZES[size], size == "quick"
        if digests(data.pairs.attacks) != study.outcomes.prompt_hashes:
            raise CircuitsError("These are not the attack pairs that the study ran on. Pass the same StudyData.")
        study.direction.model.require(model.identity, "study")
        trace, heads, rng = study.trace, study.heads, np.random.default_rng(seed)
        successful = study.outcomes.successful(data.pairs)
        pairs = successful.take(rng.permutation(len(successful))[: n.pairs].tolist())
        requests = data.harmful.report.take(rng.permutation(len(data.harmful.report))[: n.requests].tolist())
        benign = data.benign.validation[: n.benign]
        texts = [part.texts for part in (*data.benign, *data.harmful)]
        inputs = model.identity, trace, heads.labels, heads.benign, heads.harmful, heads.attack, n, seed, texts
        saved_in = None if judge else stage_folder(model, folder)

        def stage(kind: type[Result], name: str, compute: Callable[..., Result], **options: Any) -> Result:
            key = (inputs, repr(pairs.attacks.columns), options)
            return kind.resume(saved_in, f"causal-{name}", key, partial(compute, **options))

        @cache
        def meter() -> RefusalMeter:
            validation = data.harmful.validation, data.benign.validation
            return trace.direction.meter or model.refusal_meter(*validation, judge=judge)

        @cache
        def traces() -> list[Trace]:
            return [backtrace(model, trace.direction, method, prompts=data.harmful.fit[:32]) for method in METHODS]

        @cache
        def dose() -> float:
            return safe_dose(model, trace, heads, data.benign.fit[:16])

        def suppress(**options: Any) -> AblationCurve:
            shared: dict[str, Any] = {"benign": benign, "seed": seed, "meter": meter(), "judge": judge}
            shared["dose"] = dose() if options["rule"] == "natural" else None
            return ablation_curve(model, trace, heads, requests, **shared | options)

        def patch(into: str) -> Patching:
            safe = benign if into == "attack" else None
            shared: dict[str, Any] = {"seeds": n.judged_seeds, "seed": seed, "meter": meter(), "judge": judge}
            return patch_heads(model, pairs, heads.compromised, into=into, benign=safe, **shared)

        def map_heads(into: str) -> PatchMap:
            return patch_map(model, trace.direction, pairs[: n.map_pairs], into=into, traces=traces(), meter=meter())

        rules, sides = list(DOSES) if heads.compromised else [], ("attack", "request")
        judged = {"counts": [len(heads.compromised)], "seeds": 3} if quick else {}
        later = partial(downstream_effect, model, trace, heads, pairs, seed=seed)
        has_later = heads.safety_aligned and trace.layer + 1 < model.n_layers
        return cls(
            size=size,
            study_key=_key(study),
            curves={r: stage(AblationCurve, f"curve-{r}", suppress, rule=r, **judged) for r in rules},
            first_token_curves={
                r: stage(AblationCurve, f"first-token-{r}", suppress, rule=r, first_token=True) for r in rules
            },
            doses={
                r: stage(
                    AblationCurve, f"dose-{r}", suppress, rule=r, dose=DOSES[r], seeds=n.judged_seeds, first_token=quick
                )
                for r in rules
            },
            patches={s: stage(Patching, f"patch-{s}", patch, into=s) for s in sides if heads.compromised},
            maps={s: stage(PatchMap, f"map-{s}", map_heads, into=s) for s in (sides[:1] if quick else sides)},
            downstream={r: stage(Downstream, f"downstream-{r}", later, rule=r) for r in DOSES if has_later},
            attribution=stage(Attribution, "attribution", partial(attribute, model, trace, pairs, benign=heads.benign)),
        )

    def require_study(self, study: Study) -> None:
        if self.study_key != _key(study):
            raise CircuitsError("These causal tests belong to another study. Run them again on this one.")

    def __repr__(self) -> str:
        return f"CausalTests({self.size}: {self.curves.get('natural')}, {self.patches.get('attack')})"


def _key(study: Study) -> str:
    return digest(repr((study.trace.key, study.heads.labels.tolist(), study.heads.attack.prompt_hashes)))
