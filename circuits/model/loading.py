"""From a hub id, a folder or a bridge to a checked `Model`."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

from circuits.errors import CircuitsError
from circuits.model.chat import Chat
from circuits.model.model import Model

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def load(
    source: str | Path | TransformerBridge,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | None = None,
    system_prompt: str | None = None,
    chat_template: str | None = None,
) -> Model:
    """Load a chat model, by default on a GPU if there is one and in the dtype that is fast there.

    Only safetensors weights are read, and no code from the model's repository is run. A bridge is used as it is.
    """
    if isinstance(source, TransformerBridge):
        if dtype or device:
            raise CircuitsError("A bridge keeps its own dtype and device. Set them when you boot it.")
        if source.compatibility_mode:
            raise CircuitsError("This bridge is in compatibility mode, which rewrites its weights. Boot it afresh.")
        return Model(source, Chat(source.tokenizer, system_prompt, chat_template))

    name = str(source)
    try:
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError) as error:
        raise CircuitsError(f"The device {device!r} cannot be used: {error}") from error
    precision = _parse_dtype(dtype) if dtype else fast_dtype(place)
    tokenizer = _from_pretrained(AutoTokenizer, name)
    chat = Chat(tokenizer, system_prompt, chat_template)
    weights, loading = _from_pretrained(
        AutoModelForCausalLM, name, dtype=precision, device_map=place, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise CircuitsError(f"{name} lacks {len(missing)} weights, {missing[0]} among them. They would be random.")
    try:
        # Booting changes the tokenizer that it is given.
        bridge = TransformerBridge.boot_transformers(name, hf_model=weights, tokenizer=copy.deepcopy(tokenizer))
    except ValueError as error:
        raise CircuitsError(f"TransformerLens cannot load {name}: {error}") from error
    return Model(bridge, chat)


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        abilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        native = any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def _parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise CircuitsError(f"Unknown dtype {name!r}. Use float32, bfloat16 or float16.")
    return _DTYPES[name]


def _from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise CircuitsError(
            f"Cannot load {name}: {str(error).splitlines()[0]} "
            "Give a folder with safetensors weights or a hub id; a gated model needs `hf auth login`."
        ) from error
