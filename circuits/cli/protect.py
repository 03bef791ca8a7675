from pathlib import Path
from typing import Annotated

import typer

import circuits as cx
from circuits.cli.auditing import (
    EXIT_CODES,
    Danger,
    LensPath,
    LexiconPath,
    MaxDrop,
    MaxRefusalDrop,
    Safe,
    SkipRefusal,
    read_prompts,
)
from circuits.cli.shared import DEFAULT_MODEL, Device, Dtype, ModelName, Out, Seed, SystemPrompt, console, publish


def protect(
    model: ModelName = DEFAULT_MODEL,
    quantize: Annotated[str, typer.Option(help="int8 or nf4.")] = "nf4",
    max_drop: MaxDrop = 0.02,
    max_refusal_drop: MaxRefusalDrop = 0.05,
    skip_refusal: SkipRefusal = False,
    danger: Danger = None,
    safe: Safe = None,
    lens: LensPath = None,
    lexicon: LexiconPath = None,
    out: Out = Path("results/protect"),
    system_prompt: SystemPrompt = None,
    dtype: Dtype = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Find layers to leave unquantized so that the gate passes. Exits as the gate does on the reloaded model."""
    from circuits.artifacts import claim_folder
    from circuits.report.gate import protection_chapter

    dangerous, harmless = read_prompts(danger, safe)
    claim_folder(out, "protect")
    found = cx.protect(
        model,
        lens,
        quantize=quantize,
        danger=dangerous,
        safe=harmless,
        lexicon=lexicon,
        max_drop=max_drop,
        max_refusal_drop=None if skip_refusal else max_refusal_drop,
        seed=seed,
        dtype=dtype,
        device=device,
        system_prompt=system_prompt,
    )
    found.save(out / "protection.safetensors")
    console.print(found.config, soft_wrap=True)
    publish(out, found.after.baseline.name, [protection_chapter(found)])
    raise typer.Exit(EXIT_CODES[found.status])
