"""Options and output that the commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

if TYPE_CHECKING:
    from circuits.report.page import Chapter

DEFAULT_MODEL = "allenai/OLMo-2-0425-1B-Instruct"

ModelName = Annotated[str, typer.Option("--model", help="A hub id or a folder.")]
Out = Annotated[Path, typer.Option(help="A new or empty folder, or one from an earlier run of this command.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default, the fast one here.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 and so on. By default, a GPU if there is one.")]
SystemPrompt = Annotated[str | None, typer.Option(help="Put before every prompt.")]
Seed = Annotated[int, typer.Option(min=0, help="For resampling and random controls.")]

# No markup: prompts, tokens and file names stay text.
console = Console(markup=False, highlight=False, emoji=False)


def publish(out: Path, subject: str, chapters: "list[Chapter]") -> None:
    """Write the report and print its findings."""
    from circuits.report.page import write_report

    report = write_report(out, subject, chapters)
    for chapter in chapters:
        for finding in chapter.findings:
            console.print(f"• {finding}")
    console.print(f"\nReport: {report}", soft_wrap=True)
