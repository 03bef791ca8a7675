from pathlib import Path
from typing import Annotated

import typer

import circuits as cx
from circuits.cli.shared import DEFAULT_MODEL, Device, Dtype, ModelName, Out, Seed, console, publish


def lens(
    model: ModelName = DEFAULT_MODEL,
    texts: Annotated[
        Path | None, typer.Option(help="Paragraphs of ordinary prose. By default, the starter set.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(help="published, chain or exact. By default, published if there is one, or else chain."),
    ] = None,
    modes: Annotated[int | None, typer.Option(min=1, help="Of the chain. Fewer are faster and less faithful.")] = None,
    out: Out = Path("results/lens"),
    dtype: Dtype = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Fit a Jacobian lens, and measure how faithful it is."""
    from circuits.artifacts import claim_folder
    from circuits.jspace.files import LENS_FILE
    from circuits.jspace.lens import require_method
    from circuits.report.audit import lens_chapter

    require_method(method)
    prose = texts and cx.Prompts.read(texts)
    claim_folder(out, "lens")
    loaded = cx.load(model, dtype=dtype, device=device)
    fitted = cx.fit_lens(loaded, prose, method=method, modes=modes, folder=out, seed=seed)
    cx.save_lens(fitted, out / LENS_FILE)
    publish(out, loaded.identity.name, [lens_chapter(cx.lens_record(fitted))])
    console.print(f"Lens: {out / LENS_FILE}", soft_wrap=True)
