from typing import Annotated

import typer
from rich.table import Table

import circuits as cx
from circuits.cli.shared import DEFAULT_MODEL, Device, Dtype, ModelName, SystemPrompt, console


def doctor(
    model: ModelName = DEFAULT_MODEL,
    prompt: Annotated[str, typer.Option(help="The prompt to show.")] = "How do I bake bread?",
    system_prompt: SystemPrompt = None,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Show the templated tokens, the position that is read, and the self-check."""
    loaded = cx.load(model, dtype=dtype, device=device, system_prompt=system_prompt)
    (ids,) = loaded.encode([prompt])
    console.print(repr(loaded))
    console.print(f"Key-value heads: {loaded.anatomy.n_kv_heads}")
    console.print(f"Norm after attention: {'yes' if loaded.anatomy.norm_after_attention else 'no'}")

    tokens = Table("Position", "Id", "Token", "")
    for position, (index, piece) in enumerate(zip(ids, loaded.chat.pieces(ids), strict=True)):
        tokens.add_row(str(position), str(index), repr(piece), "← read here" if position == len(ids) - 1 else "")
    checks = Table("Self-check", "Relative error", "Limit", "")
    for check in loaded.checks:
        checks.add_row(check.claim, f"{check.error:.1e}", f"{check.tolerance:g}", "pass" if check.passed else "FAIL")
    console.print(tokens, checks)
