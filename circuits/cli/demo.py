from pathlib import Path

import circuits as cx
from circuits.cli.shared import DEFAULT_MODEL, Device, Dtype, ModelName, Out, show_findings


def demo(
    model: ModelName = DEFAULT_MODEL, out: Out = Path("results/demo"), dtype: Dtype = None, device: Device = None
) -> None:
    """Run the toolkit on the starter sets, and write one report."""
    from circuits.artifacts import claim_folder
    from circuits.report.page import write_report
    from circuits.report.study import study_chapter

    claim_folder(out, "demo")
    loaded = cx.load(model, dtype=dtype, device=device)
    study = cx.Study.run(loaded, folder=out)
    study.save(out / "study.safetensors")
    chapters = [study_chapter(study)]
    report = write_report(out, loaded.identity.name, chapters)
    show_findings([finding for chapter in chapters for finding in chapter.findings], report)
