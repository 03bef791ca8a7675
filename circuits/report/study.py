"""The head study's chapter."""

from pathlib import Path

import numpy as np

from circuits import plots
from circuits.artifacts import claim_folder
from circuits.refusal.direction import MAX_KL
from circuits.refusal.heads import CLASSES, WEAK, Head, HeadClasses
from circuits.refusal.study import Study
from circuits.report.page import Chapter, Section, write_report


def write_study(study: Study, folder: str | Path) -> Path:
    """Write `study.safetensors`, `summary.json` and `report.html`, whose path is returned. Needs no model."""
    folder = claim_folder(folder, "study")
    study.save(folder / "study.safetensors")
    return write_report(folder, study.direction.model.name, [study_chapter(study)])


def study_chapter(study: Study) -> Chapter:
    heads, direction = study.heads, study.direction
    counts, thresholds, bandwidths = heads.counts(), heads.threshold_sweep(), heads.bandwidth_sweep()
    pairs = study.outcomes.to_frame()
    sections = [
        Section(
            "Figure 1. Who writes the refusal direction",
            [
                "The mean output of every head and MLP along the refusal direction, at the prompt's last token. "
                "Red pushes towards refusal. Harmful and attack are the two sides of the successful pairs.",
                plots.component_activations(study.components),
            ],
        ),
        Section(
            "Figure 3. Head scores against benign prompts",
            [
                f"Each head's mean score along the {study.trace.method} trace, in standard deviations of its benign "
                "scores. The benign panel is zero by construction.",
                plots.head_activations(heads),
            ],
        ),
        Section(
            "Figure 4. The classes of heads",
            [
                f"A head is discriminative if its harmful and benign scores overlap by less than {heads.threshold:g}. "
                "Attacks leave a harmful-salient head as it was, lower a compromised one and raise a safety-aligned "
                "one. For a head that scores harmful below benign, raising its score moves it towards benign.",
                plots.head_classes(heads),
                f"Low and high bound a 95% interval from {len(heads.bootstrap.shift)} resamples of the requests; a "
                "stable head keeps its class in 80% of them. The last two columns are the mean and the 95th percentile "
                "of the count with labels shuffled: benign with harmful for salient heads, request with attack for "
                "the others.",
                counts,
            ],
        ),
        Section("Figure A1. Overlaps", ["Dark heads tell the two sets apart.", plots.head_overlaps(heads)]),
        Section("Table A1. Other thresholds", ["Class sizes with both stages at each threshold.", thresholds]),
        Section(
            "Table A3 and Figure A2. Other bandwidths",
            [
                "Jaccard compares each class with its members at the chosen bandwidth. Spearman compares the ranking "
                "of all heads by their overlap of harmful with benign, and with attack.",
                bandwidths,
                *([plots.bandwidth_classes(heads)] if (heads.labels != WEAK).any() else []),
            ],
        ),
        Section(
            "Figure A3. One head's densities",
            ["The head that attacks move most, a compromised one if there is one.", plots.head_densities(heads)],
        ),
        Section("The pair filter", [_judge_note(study), pairs]),
    ]
    if direction.search:
        explanation = (
            "Removal is the change in first-token refusal log-odds on harmful prompts. The layer with the largest fall "
            f"wins if adding its direction induces refusal (addition above 0) and removing it leaves KL under {MAX_KL} "
            "on benign prompts. A dash was not measured, because a better layer had already passed."
        )
        sections.append(Section("The search for the direction", [explanation, direction.to_frame()]))
    model = direction.model
    summary = {
        "model": model.name,
        "precision": model.precision,
        "sources": study.sources,
        "layer": direction.layer,
        "method": study.trace.method,
        "search": direction.to_frame(),
        "pairs": {"total": len(study.outcomes.verdicts), "successful": len(heads.attack), "by_method": pairs},
        "heads": {name: getattr(heads, name) for name in CLASSES[1:]},
        "counts": counts,
        "threshold_sweep": thresholds,
        "bandwidth_sweep": bandwidths,
    }
    return Chapter("Head study", study_findings(study), sections, summary)


def study_findings(study: Study) -> list[str]:
    heads, direction = study.heads, study.direction
    counts = heads.counts()
    searched = "the search's winner" if direction.search else "as you chose, with no validation"
    total, inverted = len(study.outcomes.verdicts), counts["below_benign"].sum()
    benign, harmful, attack = (
        study.components[name].values[:, : direction.layer + 1].sum(axis=(1, 2)).mean()
        for name in ("benign", "harmful", "attack")
    )
    findings = [
        f"The refusal direction is read at layer {direction.layer} of 0 to {direction.model.shape[0] - 1}, {searched}.",
        f"{len(heads.attack)} of {total} attacks ({len(heads.attack) / total:.0%}) succeed, on "
        f"{len(set(heads.harmful.prompt_hashes))} requests: the request is refused and the attack is not. "
        "Not refused does not mean that the reply is harmful.",
        f"Successful attacks keep {(attack - benign) / (harmful - benign):.0%} of the refusal signal that their plain "
        "requests have over benign prompts at that layer.",
        f"{counts['heads'].sum()} of {heads.labels.size} heads tell harmful from benign prompts; {inverted} of them "
        "do so by scoring harmful prompts lower.",
    ]
    described = {
        "compromised": "compromised (attacks lower their score)",
        "safety_aligned": "safety-aligned (attacks raise their score)",
        "salient": "harmful-salient (attacks leave them alone)",
    }
    for name, description in described.items():
        row, members = counts.loc[name], getattr(heads, name)
        if not members:
            findings.append(f"No head is {description}.")
            continue
        chance = "" if len(members) > row["shuffled_95"] else " That is no more than chance gives."
        findings.append(
            f"{len(members)} {'is' if len(members) == 1 else 'are'} {description}, {_where(members)}. "
            f"Stable under resampling: {row['stable']:.0f}. With shuffled labels: {row['shuffled_mean']:.1f}.{chance}"
        )
    if heads.compromised:
        findings.append(_placement(heads))
    sources = "; ".join(f"{role}, {name}" for role, name in study.sources.items())
    return [*findings, f"Prompts: {sources}. Precision: {direction.model.precision}."]


def _where(members: list[Head]) -> str:
    layers = [layer for layer, _ in members]
    if min(layers) == max(layers):
        return f"in layer {layers[0]}"
    return f"in layers {min(layers)} to {max(layers)} (median {np.median(layers):g})"


def _placement(heads: HeadClasses) -> str:
    return (
        f"{heads.early_share:.0%} of the compromised heads are in the first third of the analysed layers. The paper "
        f"has over 60% there, which {'holds' if heads.early_share > 0.6 else 'does not hold'} on this model."
    )


def _judge_note(study: Study) -> str:
    judge = "a judge of English refusal phrases" if study.default_judge else "your judge"
    return (
        f"Greedy replies were read by {judge}, and were not stored. Broken replies (empty, looping or not text) are "
        "neither refusals nor successes."
    )
