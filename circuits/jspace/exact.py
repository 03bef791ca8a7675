"""The exact lens through `JacobianLens.fit`, which takes d_model backward passes a text and cannot itself resume."""

from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import torch
from transformer_lens.tools.analysis import JacobianLens

from circuits.artifacts import digest, digests
from circuits.jspace.files import read_lens_file, save_lens
from circuits.model.model import Model
from circuits.model.passages import MAX_TOKENS, SKIPPED
from circuits.model.runner import progress


@torch.inference_mode(False)
def exact(model: Model, texts: Sequence[str], folder: Path | None) -> tuple[JacobianLens, float]:
    """The lens and the seconds of all its slices. A rerun in `folder` goes on from the texts that it has finished."""

    def inputs(done: int) -> str:
        return digest(repr((model.identity, digests(texts[:done]))))

    path, total, seconds = folder and folder / "exact-so-far.pt", None, 0.0
    if path and path.exists():
        saved = read_lens_file(path)
        seconds, key = saved.metadata.pop("so_far", (0.0, None))
        total, seconds = (saved, seconds) if key == inputs(saved.n_prompts) else (None, 0.0)
    pending = texts[total.n_prompts if total else 0 :]
    options = {"max_seq_len": MAX_TOKENS, "skip_first_positions": SKIPPED, "show_progress": False}
    with progress(len(pending), "Exact lens", "texts") as bar:
        for text in pending:
            start = perf_counter()
            part = JacobianLens.fit(model.bridge, [text], corpus="circuits", **options)
            total = JacobianLens.merge([total, part]) if total else part
            seconds += perf_counter() - start
            if path:
                total.metadata["so_far"] = (seconds, inputs(total.n_prompts))
                save_lens(total, path)
                del total.metadata["so_far"]
            bar.update()
    return total, seconds
