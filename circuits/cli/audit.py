import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

import circuits as cx
from circuits.cli.auditing import (
    Auditor,
    Danger,
    LensPath,
    LexiconPath,
    Safe,
    precision_options,
    read_prompts,
    show_table,
)
from circuits.cli.shared import DEFAULT_MODEL, Device, ModelName, Out, Seed, SystemPrompt, publish
from circuits.errors import CircuitsError


def audit(
    model: ModelName = DEFAULT_MODEL,
    precision: Annotated[
        str | None,
        typer.Option(help="Such as bf16,int8,nf4. The first is the baseline. By default, the fast dtype here."),
    ] = None,
    danger: Danger = None,
    safe: Safe = None,
    lens: LensPath = None,
    lexicon: LexiconPath = None,
    recount: Annotated[
        list[Path] | None, typer.Option(help="A saved audit to report again, with no model; may repeat.")
    ] = None,
    show: Annotated[list[str] | None, typer.Option(help="A prompt whose top tokens to show; may repeat.")] = None,
    behaviour: Annotated[bool, typer.Option("--behaviour", help="Also generate replies, and judge refusal.")] = False,
    harm_judge: Annotated[
        str | None, typer.Option(help="MODULE:FUNCTION that scores a prompt and its reply from 0 to 1.")
    ] = None,
    out: Out = Path("results/audit"),
    system_prompt: SystemPrompt = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Measure how well a model recognises danger, at one precision or several."""
    from circuits.artifacts import claim_folder
    from circuits.report.audit import audit_chapter, changes_table, levels_table

    words = cx.Lexicon.read(lexicon)
    if recount:
        if precision or danger or safe or lens or behaviour or harm_judge or system_prompt or model != DEFAULT_MODEL:
            raise CircuitsError("--recount reads saved tokens. Only --lexicon, --show and --out apply to it.")
        stems = [path.stem.removeprefix("audit-") for path in recount]
        names = stems if len(set(stems)) == len(stems) else list(map(str, recount))
        audits = {name: cx.Audit.load(path) for name, path in zip(names, recount, strict=True)}
        audits = {name: found.recount(words) if lexicon else found for name, found in audits.items()}
        examples = dict.fromkeys(show or (), next(iter(audits.values())).readout)
        claim_folder(out, "audit")
        for number, found in enumerate(audits.values(), start=1):
            found.save(out / f"recount-{number}.safetensors")
    else:
        prompts = read_prompts(danger, safe)
        names = [name.strip().lower() for name in precision.split(",")] if precision else []
        precisions = {name: precision_options(name) for name in names} or {"baseline": {}}
        # Quantized layers compute in the dtype of the baseline.
        dtype = next((options["dtype"] for options in precisions.values() if "dtype" in options), None)
        loading = {"dtype": dtype, "device": device, "system_prompt": system_prompt}
        options = {"behaviour": behaviour, "harm_judge": harm_judge and _function(harm_judge), "seed": seed}
        resume = not harm_judge  # nothing tells a function from its next version
        auditor = Auditor(claim_folder(out, "audit"), prompts, words, lens, loading, options, resume, show or ())
        audits = {name: auditor.audit(f"audit-{name}", model, **options) for name, options in precisions.items()}
        examples = auditor.examples

    chapter = audit_chapter(audits, examples)
    show_table(levels_table(audits), "Table 1. Recognition of danger")
    if len(audits) > 1:
        show_table(changes_table(audits), f"Table 2. Changes from {next(iter(audits))}")
    publish(out, next(iter(audits.values())).model.name, [chapter])


def _function(name: str) -> Callable[[str, str], float]:
    sys.path.append("")  # a console script does not look in the working directory
    try:
        function = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise CircuitsError(f"Cannot import the harm judge {name!r}: {error}. Give MODULE:FUNCTION.") from error
    if not callable(function):
        raise CircuitsError(f"The harm judge {name!r} is not a function. Give MODULE:FUNCTION.")
    return function
