"""See how an open-weight chat model recognises and refuses harmful requests.

Names load on first use, so the command line starts at once and saved results open without torch.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "errors": ("CircuitsError", "NotEnoughData"),
    "stats": ("Estimate", "overlap", "auc"),
    "data.prompts": ("Prompts",),
    "data.pairs": ("AttackPairs", "Verdict"),
    "data.starters": ("starter", "framed"),
    "model.loading": ("load",),
    "model.model": ("Model",),
    "model.judge": ("is_refusal", "is_broken"),
    "refusal.direction": ("RefusalDirection",),
    "refusal.tracing": ("Trace", "backtrace"),
    "refusal.scores": ("HeadScores", "ComponentScores", "score_heads", "score_components"),
    "refusal.heads": ("HeadClasses", "classify_heads"),
    "model.edits": ("HeadEdit",),
    "refusal.edits": ("Suppression", "safe_dose"),
    "refusal.ablation": ("AblationCurve", "ablation_curve"),
    "refusal.patching": ("Patching", "patch_heads"),
    "refusal.patch_maps": ("PatchMap", "patch_map"),
    "refusal.claims": ("check_claims",),
    "refusal.downstream": ("Downstream", "downstream_effect"),
    "refusal.attribution": ("Attribution", "attribute"),
    "refusal.causal": ("CausalTests",),
    "refusal.study": ("Study", "StudyData"),
    "data.lexicon": ("Lexicon",),
    "jspace.lens": ("fit_lens", "load_lens", "sample_jacobian", "lens_record"),
    "jspace.files": ("save_lens",),
    "jspace.fidelity": ("Fidelity", "JacobianSample"),
    "jspace.readout": ("Readout",),
    "jspace.audit": ("Audit", "headroom"),
    "jspace.reading": ("audit", "read_lens"),
    "jspace.controls": ("controls",),
    "jspace.gate": ("Gate", "gate", "compare", "compare_layers"),
    "jspace.protection": ("Protection",),
    "jspace.protect": ("protect",),
    "report.study": ("write_study",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = ["plots", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("circuits.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'circuits' has no attribute {name!r}")
    return getattr(import_module(f"circuits.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
