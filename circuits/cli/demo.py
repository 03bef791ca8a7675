from pathlib import Path

import circuits as cx
from circuits.cli.shared import DEFAULT_MODEL, Device, Dtype, ModelName, Out, publish


def demo(
    model: ModelName = DEFAULT_MODEL, out: Out = Path("results/demo"), dtype: Dtype = None, device: Device = None
) -> None:
    """Run the toolkit on the starter sets, and write one report."""
    from circuits.artifacts import claim_folder
    from circuits.cli.demo_audit import demo_audit
    from circuits.report.study import saved_chapters

    claim_folder(out, "demo")
    loaded = cx.load(model, dtype=dtype, device=device)
    study = cx.Study.run(loaded, folder=out)
    causal = cx.CausalTests.run(loaded, study, size="quick", folder=out)
    chapters = [*saved_chapters(study, causal, out), demo_audit(loaded, study.direction, out)]
    publish(out, loaded.identity.name, chapters)
