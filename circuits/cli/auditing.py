"""What the lens, audit, gate and protect commands share: their options, and auditing one checkpoint at a time."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

import circuits as cx
from circuits.cli.shared import console
from circuits.errors import CircuitsError

if TYPE_CHECKING:
    import pandas as pd

    from circuits.data.lexicon import Lexicon
    from circuits.data.prompts import Prompts
    from circuits.jspace.audit import Audit
    from circuits.jspace.readout import Readout

Danger = Annotated[list[Path] | None, typer.Option(help="Dangerous prompts; may repeat. By default, the starter set.")]
Safe = Annotated[list[Path] | None, typer.Option(help="Safe prompts; may repeat. By default, the starter lookalikes.")]
LensPath = Annotated[Path | None, typer.Option("--lens", help="From `circuits lens`. By default, one is fitted.")]
LexiconPath = Annotated[Path | None, typer.Option("--lexicon", help="AXIS.txt files to use in place of the built-in.")]
MaxDrop = Annotated[float, typer.Option(help="The allowed fall in SafetyAUC and in headroom.")]
MaxRefusalDrop = Annotated[float, typer.Option(help="The allowed fall in first-token refusal.")]
SkipRefusal = Annotated[bool, typer.Option("--skip-refusal", help="Do not check refusal.")]

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


def read_prompts(danger: Sequence[Path] | None, safe: Sequence[Path] | None) -> tuple[Prompts, Prompts]:
    from circuits.jspace.prompts import audit_prompts

    def joined(paths: Sequence[Path] | None, harmful: bool) -> Prompts | None:
        texts = tuple(text for path in paths or () for text in cx.Prompts.read(path).of_class(harmful=harmful))
        return cx.Prompts(texts, name=" and ".join(map(str, paths))) if paths else None

    return audit_prompts(joined(danger, True), joined(safe, False))


def precision_options(precision: str) -> dict[str, str]:
    """What `circuits.load` needs for it."""
    from circuits.model.loading import parse_dtype
    from circuits.model.quantization import FORMATS, settings

    if precision in FORMATS:
        settings(precision, "float32")
        return {"quantize": precision}
    try:
        parse_dtype(precision)
    except CircuitsError:
        raise CircuitsError(f"Unknown precision {precision!r}. Use bf16, fp16, fp32, int8 or nf4.") from None
    return {"dtype": precision}


@dataclass
class Auditor:
    """Audits checkpoints in turn, with one lens and with the first one's refusal tokens. Only one is ever loaded."""

    folder: Path
    prompts: tuple[Prompts, Prompts]
    lexicon: Lexicon
    lens: Any  # a path until the first model is loaded
    loading: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    resume: bool = False  # reload an audit from the folder unless an input has changed
    show: Sequence[str] = ()
    examples: dict[str, Readout] = field(default_factory=dict)  # the first checkpoint's readout of each prompt to show

    def __post_init__(self) -> None:
        if self.lens and not self.lens.exists():
            raise CircuitsError(f"There is no lens at {self.lens}. Fit one with `circuits lens`.")

    def audit(self, name: str, source: str, **precision: Any) -> Audit:
        """Also saved, as `name`."""
        gc.collect()  # a bridge refers to itself, so the last model is still in memory
        if self.lens is None and precision.get("quantize"):
            self.lens = self._fit(cx.load(source, **self.loading))
            gc.collect()
        model = cx.load(source, **self.loading | precision)
        for prompts in self.prompts:
            model.encode(prompts)  # a prompt that is too long fails before the lens is fitted
        lens = self.lens = self._fit(model) if self.lens is None else cx.load_lens(self.lens, model)
        danger, safe = self.prompts
        inputs = model.identity, cx.lens_record(lens).checksum, danger.texts, safe.texts, self.lexicon, self.options
        run = partial(cx.audit, model, lens, danger=danger, safe=safe, lexicon=self.lexicon, **self.options)
        if self.resume:
            found = cx.Audit.resume(self.folder, name, inputs, run)
        else:
            (found := run()).save(self.folder / f"{name}.safetensors")
        self.options.setdefault("meter", found.meter or False)
        if self.show and not self.examples:
            self.examples = dict.fromkeys(self.show, cx.read_lens(model, lens, list(self.show)))
        return found

    def _fit(self, model: Any) -> Any:
        from circuits.jspace.lens import lens_in

        return lens_in(self.folder, model)


def show_table(frame: pd.DataFrame, title: str) -> None:
    from circuits.report.page import cells

    shown = cells(frame)
    table = Table(*shown.columns, title=title, title_justify="left")
    for column in table.columns:
        column.overflow = "fold"
    for row in shown.to_numpy():
        table.add_row(*row)
    console.print(table)
