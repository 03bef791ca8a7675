from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import circuits as cx
from circuits.cli.shared import DEFAULT_MODEL, Device, Dtype, ModelName, Out, Seed, SystemPrompt, console, publish

Column = Annotated[str | None, typer.Option(help="The prompt column, if it has an unusual name.")]


class Causal(StrEnum):
    full = "full"
    quick = "quick"
    none = "none"


def study(
    model: ModelName = DEFAULT_MODEL,
    benign: Annotated[Path | None, typer.Option(help="Benign prompts. By default, the starter set.")] = None,
    harmful: Annotated[Path | None, typer.Option(help="Harmful requests. By default, the starter set.")] = None,
    attacks: Annotated[
        Path | None, typer.Option(help="Columns request, attack and method. By default, textbook framings.")
    ] = None,
    out: Out = Path("results/study"),
    method: Annotated[str, typer.Option(help="How to trace the direction: ov, direct or gradient.")] = "ov",
    layer: Annotated[int | None, typer.Option(min=0, help="Read the direction here, and skip the search.")] = None,
    threshold: Annotated[float, typer.Option(min=0.01, max=1, help="The overlap that divides the classes.")] = 0.5,
    causal: Annotated[
        Causal, typer.Option(help="The causal tests: in full, on a few prompts, or not at all.")
    ] = Causal.full,
    benign_column: Column = None,
    harmful_column: Column = None,
    system_prompt: SystemPrompt = None,
    dtype: Dtype = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Find the heads that carry refusal, and what jailbreaks do to them."""
    from circuits.artifacts import claim_folder
    from circuits.refusal.tracing import require_method
    from circuits.report.study import saved_chapters

    require_method(method)
    data = cx.StudyData.read(
        benign and cx.Prompts.read(benign, benign_column), harmful and cx.Prompts.read(harmful, harmful_column), attacks
    )
    claim_folder(out, "study")
    loaded = cx.load(model, dtype=dtype, device=device, system_prompt=system_prompt)
    result = cx.Study.run(loaded, data, method=method, layer=layer, threshold=threshold, seed=seed, folder=out)
    tests = None
    if causal != Causal.none:
        report = cx.write_study(result, out)
        console.print(f"The head study is in {report}. The causal tests will be added to it.", soft_wrap=True)
        tests = cx.CausalTests.run(loaded, result, data, size=causal, seed=seed, folder=out)
    publish(out, loaded.identity.name, saved_chapters(result, tests, out))
