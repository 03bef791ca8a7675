"""Fitting, checking and measuring lenses. A lens is always TransformerLens's `JacobianLens`.

TransformerLens tells models apart by name. Ours carry the model's `Identity` in their metadata instead, so one serves
its model's fine-tunes and quantizations under any path, and no other model.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from transformer_lens.tools.analysis import JacobianLens, jacobian_lens

from circuits.artifacts import Identity, digest, digests
from circuits.data.prompts import Prompts, PromptsLike, texts_of
from circuits.data.starters import starter
from circuits.errors import CircuitsError, NotEnoughData
from circuits.jspace.chain import chain, default_modes
from circuits.jspace.exact import exact
from circuits.jspace.fidelity import Fidelity, JacobianSample, LensRecord
from circuits.jspace.files import LENS_FILE, read_lens_file, save_lens
from circuits.model.model import Model
from circuits.model.passages import Passages

METHODS = ("published", "chain", "exact")
HELD_OUT, DIRECTIONS = 8, 4


def fit_lens(
    model: Model,
    texts: PromptsLike | None = None,
    *,
    method: str | None = None,
    held_out: PromptsLike | None = None,
    modes: int | None = None,
    folder: str | Path | None = None,
    seed: int = 0,
) -> JacobianLens:
    """By default, the published lens if there is one and no texts are given, and otherwise the chain.

    Its fidelity is measured on `held_out`, by default set aside from the texts. The exact fit resumes from `folder`.
    """
    method = method or ("published" if texts is None and _is_published(model) else "chain")
    require_method(method)
    modes = default_modes(model.anatomy.d_model) if modes is None else modes
    if model.n_layers < 2 or modes < 1:
        raise CircuitsError("A lens needs a model of two layers or more, and one mode or more.")
    fit, held = _split(texts, held_out)
    if method == "published":
        return _adopt(_download(model), model, "published", held, seed)
    start, passages = perf_counter(), Passages.encode(model.runner, fit)
    sample = sample_jacobian(model, held, seed=seed)  # first, so that bad texts fail before the long part
    if method == "exact":
        seconds = perf_counter() - start
        lens, fitting = exact(model, fit, Path(folder) if folder else None)
        seconds += fitting
    else:
        about = {"model_name": model.identity.name, "estimator": "circuits_chain", "modes": modes}
        lens = JacobianLens(chain(passages, modes), n_prompts=len(fit), d_model=model.anatomy.d_model, metadata=about)
        seconds = perf_counter() - start
    _require_finite(lens)
    return _stamped(lens, model, method, sample.fidelity(lens), seconds=seconds, text_hashes=digests(fit))


def lens_in(folder: Path, model: Model, *, modes: int | None = None) -> JacobianLens:
    """The default lens of `model`: the one in `folder` if an earlier run left it there, or else a new one."""
    modes = modes or default_modes(model.anatomy.d_model)
    if (path := folder / LENS_FILE).exists():
        lens = read_lens_file(path)
        if _fitted_on(lens) == model.identity and lens.metadata.get("modes", modes) == modes:
            return lens
    save_lens(lens := fit_lens(model, modes=modes), path)
    return lens


def sample_jacobian(model: Model, texts: PromptsLike, *, directions: int = DIRECTIONS, seed: int = 0) -> JacobianSample:
    """Exact rows along random directions, at one backward pass for each text and direction."""
    texts = list(dict.fromkeys(texts_of(texts)))
    if len(texts) < 3 or directions < 2:
        raise NotEnoughData("Measuring a lens takes at least 3 distinct texts and 2 directions.")
    vectors = np.random.default_rng(seed).choice([-1, 1], (directions, model.anatomy.d_model)).astype(np.float32)
    rows = Passages.encode(model.runner, texts).jacobian_rows(vectors)
    return JacobianSample(rows, vectors, digests(texts), model.identity)


def load_lens(source: JacobianLens | str | Path, model: Model) -> JacobianLens:
    """A lens or its file, once it is sure to belong to `model` or its base. One from elsewhere is measured for that."""
    lens = source if isinstance(source, JacobianLens) else read_lens_file(source)
    _require_finite(lens)
    if not (fitted_on := _fitted_on(lens)):
        return _adopt(lens, model, "external", _split(None, None)[1], seed=0)
    if not fitted_on.same_lineage(model.identity):
        raise CircuitsError(
            f"The lens comes from {fitted_on.name}, and {model.identity.name} is not that model or a version of it. "
            "Fit one on this model."
        )
    return lens


def lens_record(lens: JacobianLens) -> LensRecord:
    """The lens's method, fidelity and fitting time, and a checksum that saving in float16 does not change."""
    if not (ours := lens.metadata.get("circuits")):
        raise CircuitsError("This lens has not been measured. Pass it through circuits.load_lens first.")
    sample = torch.cat([lens.jacobians[layer].flatten()[::7].half() for layer in lens.source_layers])
    checksum = hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:16]
    return LensRecord(
        ours["method"], checksum, lens.n_prompts, ours.get("seconds"), Fidelity(**_tuples(ours["fidelity"]))
    )


def require_method(method: str | None) -> None:
    if method not in (None, *METHODS):
        raise CircuitsError(f"Unknown lens method {method!r}. Choose from {', '.join(METHODS)}.")


def _split(texts: PromptsLike | None, held_out: PromptsLike | None) -> tuple[Sequence[str], Sequence[str]]:
    """Texts to fit on, in an order of their own, and others to measure on. Too few to share go to the fit."""
    prose = starter("prose").split()
    given = Prompts.read(prose.fit if texts is None else texts)
    if held_out is None:
        plenty = texts is not None and len(set(given)) >= 20
        held_out = (given.split(report=False) if plenty else prose).validation[:HELD_OUT]
    held = texts_of(held_out)
    if not (fit := sorted(set(given.without(held)), key=digest)):
        raise NotEnoughData("No text is left to fit the lens on: all of them are held out to measure it.")
    return fit, held


def _adopt(lens: JacobianLens, model: Model, method: str, held: Sequence[str], seed: int) -> JacobianLens:
    if lens.metadata.get("target_layer", model.n_layers - 1) != model.n_layers - 1:
        raise CircuitsError(f"The lens does not lead to the last layer of {model.identity.name}.")
    fidelity = sample_jacobian(model, held, seed=seed).fidelity(lens)
    if not np.mean(fidelity.cosine) >= np.mean(fidelity.logit_lens):
        raise CircuitsError(
            f"The lens does not belong to {model.identity.name}: its cosine with that model's Jacobian is "
            f"{np.mean(fidelity.cosine):.2f}, and no lens at all gives {np.mean(fidelity.logit_lens):.2f}."
        )
    return _stamped(lens, model, method, fidelity)


def _stamped(lens: JacobianLens, model: Model, method: str, fidelity: Fidelity, **notes: Any) -> JacobianLens:
    ours = {"method": method, "model": asdict(model.identity), "fidelity": asdict(fidelity), **notes}
    metadata = lens.metadata | {"circuits": json.loads(json.dumps(ours))}
    return JacobianLens(lens.jacobians, n_prompts=lens.n_prompts, d_model=lens.d_model, metadata=metadata)


def _fitted_on(lens: JacobianLens) -> Identity | None:
    return Identity(**_tuples(ours["model"])) if (ours := lens.metadata.get("circuits")) else None


def _is_published(model: Model) -> bool:
    return jacobian_lens._resolve_registry_entry(model.identity.name) is not None


def _download(model: Model) -> JacobianLens:
    if not _is_published(model):
        raise CircuitsError(f"TransformerLens knows no published lens for {model.identity.name}. Use the chain method.")
    try:
        return JacobianLens.from_pretrained(model.identity.name)
    except OSError as error:
        raise CircuitsError(
            f"The published lens for {model.identity.name} cannot be downloaded ({type(error).__name__}). "
            "Fit one with the chain method (circuits lens --method chain)."
        ) from error


def _require_finite(lens: JacobianLens) -> None:
    for layer, jacobian in lens.jacobians.items():
        if not jacobian.sum().isfinite():
            raise CircuitsError(f"The lens holds NaN or infinity at layer {layer}. Fit and save it in float32.")


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
