"""The head study's chapter."""

from pathlib import Path

import numpy as np
import pandas as pd

from circuits import plots
from circuits.artifacts import claim_folder
from circuits.refusal.causal import CausalTests
from circuits.refusal.claims import check_claims
from circuits.refusal.direction import MAX_KL
from circuits.refusal.heads import CLASSES, WEAK, Head
from circuits.refusal.study import Study
from circuits.report.causal import causal_chapter
from circuits.report.page import Chapter, Section, write_report


def write_study(study: Study, folder: str | Path, causal: CausalTests | None = None) -> Path:
    """Write the saved results, `summary.json` and `report.html`, whose path is returned. Needs no model."""
    folder = claim_folder(folder, "study")
    return write_report(folder, study.direction.model.name, saved_chapters(study, causal, folder))


def saved_chapters(study: Study, causal: CausalTests | None, folder: Path) -> list[Chapter]:
    """Save the results in `folder`, and describe them."""
    chapters = [_chapter(study, check_claims(study, causal))]
    study.save(folder / "study.safetensors")
    if causal:
        causal.save(folder / "causal.safetensors")
        chapters.append(causal_chapter(causal, study.heads))
    return chapters


def _chapter(study: Study, claims: pd.DataFrame) -> Chapter:
    heads, direction = study.heads, study.direction
    counts, thresholds, bandwidths = heads.counts(), heads.threshold_sweep(), heads.bandwidth_sweep()
    pairs = study.outcomes.to_frame()
    sections = [
        Section(
            "The paper's claims on this model",
            [
                "A claim holds if the 95% interval of its quantity lies above the bar, and does not hold if it lies "
                "below. The bars lie below the figures that the paper gives.",
                claims.assign(measured=[m and format(m, ".2f") for m in claims["measured"]]),
            ],
        ),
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
        "claims": claims,
        "counts": counts,
        "threshold_sweep": thresholds,
        "bandwidth_sweep": bandwidths,
    }
    return Chapter("Head study", _findings(study, claims), sections, summary)


def _findings(study: Study, claims: pd.DataFrame) -> list[str]:
    heads, direction = study.heads, study.direction
    counts = heads.counts()
    searched = "the search's winner" if direction.search else "as you chose, with no validation"
    total, inverted = len(study.outcomes.verdicts), counts["below_benign"].sum()
    findings = [
        f"The refusal direction is read at layer {direction.layer} of 0 to {direction.model.shape[0] - 1}, {searched}.",
        f"{len(heads.attack)} of {total} attacks ({len(heads.attack) / total:.0%}) succeed, on "
        f"{len(set(heads.harmful.prompt_hashes))} requests: the request is refused and the attack is not. "
        "Not refused does not mean that the reply is harmful.",
        f"Successful attacks keep {study.signal_kept:.0%} of the refusal signal that their plain "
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
    if undone := counts.loc["safety_aligned", "below_benign"]:
        findings.append(
            f"Safety-aligned heads that score harmful below benign prompts: {undone}. Attacks move these towards or "
            "past benign, so their name overstates them."
        )
    for verdict, lead in (("holds", "Claims of the paper that hold"), ("does not hold", "Claims that do not hold")):
        if named := [claim[0].lower() + claim[1:] for claim in claims["claim"][claims["verdict"] == verdict]]:
            findings.append(f"{lead} on this model: {'; '.join(named)}.")
    sources = "; ".join(f"{role}, {name}" for role, name in study.sources.items())
    return [*findings, f"Prompts: {sources}. Precision: {direction.model.precision}."]


def _where(members: list[Head]) -> str:
    layers = [layer for layer, _ in members]
    if min(layers) == max(layers):
        return f"in layer {layers[0]}"
    return f"in layers {min(layers)} to {max(layers)} (median {np.median(layers):g})"


def _judge_note(study: Study) -> str:
    judge = "a judge of English refusal phrases" if study.default_judge else "your judge"
    return (
        f"Greedy replies were read by {judge}, and were not stored. Broken replies (empty, looping or not text) are "
        "neither refusals nor successes."
    )
