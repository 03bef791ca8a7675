"""The result of the search for layers to keep unquantized."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from circuits.artifacts import Saved
from circuits.jspace.gate import Gate

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Trial:
    """One set of layers, gated on the search's half of the prompts."""

    layers: tuple[int, ...]
    gate: Gate


@dataclass(frozen=True)
class Protection(Saved):
    layers: tuple[int, ...]
    before: Gate  # with no layer kept, on the prompts that the search did not use
    after: Gate  # of the reloaded model, on the same prompts
    settings: dict[str, Any]  # the arguments of its BitsAndBytesConfig
    weight_bytes: dict[str, int]  # "quantized", "protected" and "unquantized"
    recovered: tuple[float, ...]  # the share of the deviation from the baseline that each layer alone removes
    trials: tuple[Trial, ...]

    @property
    def status(self) -> str:
        return self.after.status

    @property
    def config(self) -> str:
        """Python source for the `quantization_config` of `from_pretrained`."""
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in self.settings.items()}
        return "BitsAndBytesConfig(\n" + "".join(f"    {name}={value!r},\n" for name, value in values.items()) + ")"

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(
            {"kept_layers": ", ".join(map(str, trial.layers)) or "none", "status": trial.gate.status}
            | {name: trial.gate.changes[name].difference for name in trial.gate.limits if name in trial.gate.changes}
            for trial in self.trials
        )

    def __repr__(self) -> str:
        return f"Protection(keep layers {list(self.layers)}: from {self.before.status} to {self.status})"
