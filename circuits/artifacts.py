"""Saving and loading results: one safetensors file each, arrays as tensors and everything else as JSON metadata."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from circuits.errors import CircuitsError

FORMAT_VERSION = 1


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digests(texts: Iterable[str]) -> tuple[str, ...]:
    """What results keep of their prompts: enough to tell them apart, without the text."""
    return tuple(map(digest, texts))


@dataclass(frozen=True)
class Identity:
    """Which model, at what precision and with what chat template, a result came from.

    Weights are compared and names are not: one model has many paths, and one path holds many checkpoints.
    """

    name: str
    architecture: str
    shape: tuple[int, ...]  # layers, heads, width
    precision: str
    chat_template: str
    system_prompt: str | None
    checksum: str  # of every parameter
    sketch: tuple[float, ...]  # a sample of the embedding, which quantization leaves alone

    def same_lineage(self, other: Self) -> bool:
        """Whether both are the same base model, perhaps fine-tuned or quantized."""
        return self._distance(other) < 0.5

    def require(self, other: Self, what: str) -> None:
        """Refuse `other` unless it is this checkpoint, at any precision, with this template."""
        retrained = self.precision == other.precision and self.checksum != other.checksum
        if retrained or self._distance(other) > 0.005:
            raise CircuitsError(
                f"The {what} comes from {self.name}, and {other.name} has other weights. Compute it on this model."
            )
        if (self.chat_template, self.system_prompt) != (other.chat_template, other.system_prompt):
            raise CircuitsError(
                f"The {what} was made with another chat template or system prompt. "
                "Load the model as it was loaded then, or compute it again."
            )

    def _distance(self, other: Self) -> float:
        if (self.architecture, self.shape) != (other.architecture, other.shape):
            return np.inf
        return float(np.linalg.norm(np.subtract(self.sketch, other.sketch)) / np.linalg.norm(self.sketch))


class Saved:
    """Gives a frozen dataclass `save` and `load`. Fields may be arrays, JSON values, tuples, dicts or dataclasses."""

    def save(self, path: str | Path, *, inputs: str = "") -> None:
        arrays: dict[str, np.ndarray] = {}
        tree = json.dumps(_flatten(self, "", arrays))
        metadata = {
            "circuits_format": str(FORMAT_VERSION),
            "kind": type(self).__name__,
            "fields": tree,
            "inputs": inputs,
        }
        with atomic(path) as draft:
            draft.write_bytes(save(arrays, metadata))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            with safe_open(path, framework="numpy") as file:
                metadata = file.metadata() or {}
                if "circuits_format" not in metadata:
                    raise CircuitsError(f"{path} was not saved by circuits.")
                if int(metadata["circuits_format"]) > FORMAT_VERSION:
                    raise CircuitsError(f"{path} was saved by a newer circuits. Upgrade to open it.")
                if metadata["kind"] != cls.__name__:
                    raise CircuitsError(f"{path} holds {metadata['kind']}, not {cls.__name__}.")
                return _rebuild(cls, json.loads(metadata["fields"]), file)
        except (SafetensorError, OSError) as error:
            raise CircuitsError(f"{path} is missing, cut short or not a saved result ({error}).") from error

    @classmethod
    def resume(cls, folder: Path | None, name: str, inputs: Any, compute: Callable[[], Self]) -> Self:
        """A stage of a long job: reload it from `folder` if it was computed there from the same `inputs`."""
        if folder is None:
            return compute()
        path = folder / f"{name}.safetensors"
        arrays: dict[str, np.ndarray] = {}
        described = json.dumps([version("safety-circuits"), _flatten(inputs, "", arrays)])
        key = hashlib.sha256(described.encode() + b"".join(array.tobytes() for array in arrays.values())).hexdigest()
        with suppress(SafetensorError, OSError), safe_open(path, framework="numpy") as file:
            if (file.metadata() or {}).get("inputs") == key:
                return cls.load(path)
        result = compute()
        result.save(path, inputs=key)
        return result


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """A draft to write to, which replaces `path` only once it is whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def claim_folder(folder: str | Path, command: str) -> Path:
    """Create an output folder. One that exists must be empty or hold this command's earlier results."""
    folder = Path(folder)
    marker = folder / f".circuits-{command}"
    if folder.exists() and not marker.exists() and (folder.is_file() or any(folder.iterdir())):
        raise CircuitsError(f"{folder} holds something other than `circuits {command}` results. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    return folder


def _flatten(value: Any, key: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[key[1:]] = np.ascontiguousarray(value)
        return {"$tensor": key[1:]}
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {name: _flatten(item, f"{key}.{name}", arrays) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_flatten(item, f"{key}.{index}", arrays) for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _rebuild(hint: Any, value: Any, file: Any) -> Any:
    if isinstance(hint, UnionType):  # X | None
        hint = get_args(hint)[0]
    if isinstance(value, list):
        item_hint = get_args(hint)[0] if get_origin(hint) is tuple else Any
        return tuple(_rebuild(item_hint, item, file) for item in value)
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return file.get_tensor(value["$tensor"])
    if isinstance(hint, type) and is_dataclass(hint):
        hints = get_type_hints(hint)
        return hint(**{name: _rebuild(hints[name], item, file) for name, item in value.items()})
    item_hint = get_args(hint)[1] if get_origin(hint) is dict else Any
    return {name: _rebuild(item_hint, item, file) for name, item in value.items()}
