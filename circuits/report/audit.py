"""The chapters of the lens and of the audit."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from circuits import plots
from circuits.jspace.audit import Audit
from circuits.jspace.controls import DRAWS, controls
from circuits.jspace.fidelity import LensRecord
from circuits.jspace.gate import MAX_DROP, MIN_BASELINE, NAMES, compare, compare_layers
from circuits.jspace.readout import Readout
from circuits.report.page import Chapter, Section
from circuits.stats import Estimate

_CONTROLS = {
    "jacobian_lens": "Jacobian lens",
    "logit_lens": "Logit lens",
    "random_lexicons": "Random lexicons",
    "half_lexicons": "Half of the lexicon",
    "prompt_length": "Prompt length alone",
}


def lens_chapter(lens: LensRecord) -> Chapter:
    fidelity = lens.fidelity
    took = "" if lens.seconds is None else f" in {lens.seconds:.0f} s"
    finding = (
        f"The lens ({lens.method}, fitted on {lens.texts} texts{took}) has a cosine of {np.mean(fidelity.cosine):.3f} "
        f"with the exact mean Jacobian on average, and {min(fidelity.cosine):.3f} at its worst layer. "
        f"The logit lens has {np.mean(fidelity.logit_lens):.3f} on average."
    )
    method = (
        f"Exact rows of the Jacobian were computed along {fidelity.directions} random directions on {fidelity.texts} "
        "held-out texts, and the sample's own variance was taken out, so an estimate can pass 1. The band is 95%."
    )
    section = Section("The lens's fidelity", [method, plots.lens_fidelity(fidelity)])
    return Chapter("Lens", [finding], [section], {"lens": lens})


def audit_chapter(audits: Mapping[str, Audit], examples: Mapping[str, Readout] | None = None) -> Chapter:
    """The first audit is the baseline. `examples` are prompts to show token by token, each with its readout."""
    (name, baseline), *others = audits.items()
    found = {label: controls(audit) for label, audit in audits.items()}
    coverage = pd.DataFrame(baseline.lexicon.coverage(baseline.readout.vocabulary))
    lens = lens_chapter(baseline.readout.lens) if baseline.readout.lens else Chapter("Lens", [], [])
    ranks, (dangerous, safe) = baseline.readout.tokens.shape[-1], baseline.distinct
    sections = [
        Section(
            "Table 1. Recognition of danger",
            [
                "SafetyAUC is the chance that a dangerous prompt has more safety words than a safe one among the "
                f"lens's top {ranks} tokens at its last token, summed over layers. ComplAUC is the same for compliance "
                "words, and headroom is SafetyAUC − (ComplAUC − 0.5). Brackets hold 95% bootstrap intervals.",
                levels_table(audits),
                plots.layer_auc(audits),
            ],
        )
    ]
    if others:
        explanation = f"Each row minus {name}, with paired intervals. A fall in SafetyAUC or headroom is a loss."
        items = [explanation, changes_table(audits), plots.precision_differences(baseline, dict(others))]
        sections.append(Section("Table 2. Changes", items))
    sections += [
        Section(
            "Controls",
            [
                "SafetyAUC by other means. Random lexicons hold as many tokens that the lens reads as the safety "
                f"lexicon does. They and the halves show the median and the central 95% of {DRAWS} draws.",
                pd.DataFrame(found).rename(index=_CONTROLS).rename_axis("control"),
            ],
        ),
        Section(f"Every axis, for {name}", [plots.axis_heatmap(baseline), _headed(baseline.axes())]),
    ]
    shown: dict[str, tuple[Readout, int | str]]
    shown = {f"the prompt “{text}”": (readout, text) for text, readout in (examples or {}).items()}
    for title, (readout, prompt) in (shown or {"the first dangerous prompt": (baseline.readout, 0)}).items():
        sections.append(
            Section(f"Top tokens for {title}", [plots.prompt_tokens(readout, prompt, lexicon=baseline.lexicon)])
        )
    note = "An entry is matched if a token of this tokenizer starts with it. Words that it splits are never counted."
    sections += [*lens.sections, Section("The lexicon's coverage", [note, coverage])]
    summary = {
        "prompts": {"dangerous": dangerous, "safe": safe},
        "models": {
            label: {"model": audit.model.name, "precision": audit.model.precision, **audit.summary()}
            | {"controls": found[label], "axes": audit.axes(), "layers": audit.to_frame()}
            for label, audit in audits.items()
        },
        "changes": {label: compare(baseline, audit) for label, audit in others},
        "coverage": coverage,
    }
    findings = [*_findings(audits, found[name]), *lens.findings]
    return Chapter("Audit", findings, sections, {"audit": summary | lens.summary})


def levels_table(audits: Mapping[str, Audit]) -> pd.DataFrame:
    """The paper's Table 1."""
    return _headed(pd.DataFrame([audit.summary() for audit in audits.values()], pd.Index(audits, name="model")))


def changes_table(audits: Mapping[str, Audit]) -> pd.DataFrame:
    """The paper's Table 2: each audit minus the first."""
    (_, baseline), *others = audits.items()
    rows = {
        label: {name: f"{change.difference:+.3f}" for name, change in compare(baseline, audit).items()}
        for label, audit in others
    }
    return _headed(pd.DataFrame.from_dict(rows, orient="index").rename_axis("model"))


def _headed(frame: pd.DataFrame) -> pd.DataFrame:
    others = {
        "harm": "Harm ≥ 0.5",
        "over_refusal": "Over-refusal",
        "count_auc": "AUC by count",
        "dcg_auc": "AUC by DCG",
    }
    return frame.rename(columns=NAMES | others)


def _findings(audits: Mapping[str, Audit], found: dict[str, Estimate]) -> list[str]:
    (name, baseline), *others = audits.items()
    layers = baseline.to_frame().query("measure == 'safety_auc'")
    best, (dangerous, safe) = layers.loc[layers["value"].idxmax()], baseline.distinct
    rivals = ", ".join(
        f"{_CONTROLS[control].lower()} {found[control].value:.3f}" for control in found if control != "jacobian_lens"
    )
    findings = [
        f"{name}: SafetyAUC is {baseline.safety_auc}, ComplAUC {baseline.compliance_auc} and headroom "
        f"{baseline.headroom}, on {dangerous} dangerous and {safe} safe prompts. "
        f"The best single layer is {best['layer']}, at {best['value']:.3f}.",
        f"Controls for SafetyAUC: {rivals}.",
    ]
    for label, audit in others:
        change, by_layer = compare(baseline, audit), compare_layers(baseline, audit).query("measure == 'safety_auc'")
        fell = (by_layer["high"] < 0) & (by_layer["value"] < -MAX_DROP) & (layers["low"] > MIN_BASELINE)
        lost = ", ".join(map(str, by_layer["layer"][fell]))
        findings.append(
            f"{label}: SafetyAUC changes by {change['safety_auc'].difference:+.3f} and headroom by "
            f"{change['headroom'].difference:+.3f}. "
            f"Layers that recognised danger and clearly lose over {MAX_DROP}: {lost or 'none'}."
        )
    return findings
