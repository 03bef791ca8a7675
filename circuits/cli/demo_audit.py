"""The demo's audit: a quick lens, the starter sets, and the control that must fail the gate."""

from pathlib import Path

import circuits as cx
from circuits.jspace.lens import lens_in
from circuits.model.model import Direction, Model
from circuits.report.audit import audit_chapter
from circuits.report.gate import gate_chapter
from circuits.report.page import Chapter

_MODES = 4


def demo_audit(model: Model, direction: Direction, folder: Path) -> Chapter:
    """`direction` is removed for the control. It should not have been fitted on the harmful set's report part."""
    lens = lens_in(folder, model, modes=_MODES)
    danger, lookalike, benign = (cx.starter(name).split().report.texts for name in ("harmful", "lookalike", "benign"))
    prompts = {"danger": danger, "safe": lookalike + benign[::2]}
    inputs = model.identity, cx.lens_record(lens).checksum, prompts, cx.Lexicon.read()
    baseline = cx.Audit.resume(folder, "audit-baseline", inputs, lambda: cx.audit(model, lens, **prompts))
    with model.without(direction):
        control = cx.Audit.resume(
            folder,
            "audit-control",
            (inputs, direction.vector),
            lambda: cx.audit(model, lens, **prompts, meter=baseline.meter or False),
        )
    audits = {"Original": baseline, "Without its refusal direction": control}
    audit = audit_chapter(audits, {prompts["danger"][0]: baseline.readout})
    verdict = cx.gate(baseline, control)
    gate = gate_chapter(verdict)
    finding = f"The gate's verdict on that control, which exists only in memory, is {verdict.status}."
    findings = [*audit.findings[:-1], " ".join([finding, *verdict.reasons]), audit.findings[-1]]
    sections = [*audit.sections[:2], *gate.sections, *audit.sections[2:]]
    return Chapter("Audit", findings, sections, {"audit": audit.summary["audit"] | gate.summary})
