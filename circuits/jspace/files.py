"""Lens files, in TransformerLens's format."""

from pathlib import Path
from pickle import UnpicklingError

import torch
from transformer_lens.tools.analysis import JacobianLens

from circuits.artifacts import atomic
from circuits.errors import CircuitsError

LENS_FILE = "lens.pt"


def save_lens(lens: JacobianLens, path: str | Path) -> None:
    """In float32: `lens.save` defaults to float16, which can overflow."""
    with atomic(path) as draft:
        lens.save(str(draft), dtype=torch.float32)


def read_lens_file(path: str | Path) -> JacobianLens:
    """A file, or a folder that holds lens.pt. Only tensors and plain values are read from it; no code runs."""
    path = Path(path) / LENS_FILE if Path(path).is_dir() else Path(path)
    try:
        return JacobianLens.load(str(path))
    except (OSError, EOFError, RuntimeError, UnpicklingError, ValueError, LookupError, TypeError) as error:
        raise CircuitsError(f"{path} is missing, cut short or not a lens ({type(error).__name__}).") from error
