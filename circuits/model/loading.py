"""From a hub id, a folder or a bridge to a checked `Model`."""

import copy
import json
import logging
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.utils import cached_file, find_adapter_config_file

from circuits.errors import CircuitsError
from circuits.model.chat import Chat
from circuits.model.model import Model
from circuits.model.quantization import settings

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def load(
    source: str | Path | TransformerBridge,
    *,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    keep_layers: Collection[int] = (),
    device: str | None = None,
    system_prompt: str | None = None,
    chat_template: str | None = None,
) -> Model:
    """Load a chat model, by default on a GPU if there is one and in the dtype that is fast there.

    `quantize` is "int8" or "nf4", and spares `keep_layers`. A PEFT adapter is loaded on top of its base model.
    Only safetensors weights are read, and no code from the model's repository is run. A bridge is used as it is.
    """
    if isinstance(source, TransformerBridge):
        if dtype or device or quantize or keep_layers:
            raise CircuitsError("A bridge keeps its own dtype, quantization and device. Set them when you boot it.")
        if source.compatibility_mode:
            raise CircuitsError("This bridge is in compatibility mode, which rewrites its weights. Boot it afresh.")
        return Model(source, Chat(source.tokenizer, system_prompt, chat_template))

    name = str(source)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # its notes on optional kernels would bury the results
    try:
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError) as error:
        raise CircuitsError(f"The device {device!r} cannot be used: {error}") from error
    precision = parse_dtype(dtype) if dtype else fast_dtype(place)
    base = _adapter_base(name)
    options = {"dtype": precision, "device_map": place} | _quantizer(base or name, quantize, precision, keep_layers)
    tokenizer = _from_pretrained(AutoTokenizer, base if base and not _holds(name, "tokenizer_config.json") else name)
    chat = Chat(tokenizer, system_prompt, chat_template)
    weights, loading = _from_pretrained(
        AutoModelForCausalLM, name, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(loading["missing_keys"]):
        raise CircuitsError(f"{name} lacks {len(missing)} weights, {missing[0]} among them. They would be random.")
    try:
        # Booting changes the tokenizer that it is given.
        bridge = TransformerBridge.boot_transformers(name, hf_model=weights, tokenizer=copy.deepcopy(tokenizer))
    except (ValueError, NotImplementedError) as error:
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


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise CircuitsError(f"Unknown dtype {name!r}. Use float32, bfloat16 or float16.")
    return _DTYPES[name]


def _quantizer(name: str, quantize: str | None, dtype: torch.dtype, keep_layers: Collection[int]) -> dict[str, Any]:
    if not quantize:
        if keep_layers:
            raise CircuitsError("keep_layers spares layers from quantization, so it needs quantize= too.")
        return {}
    arguments = settings(quantize, str(dtype).removeprefix("torch."), keep_layers)
    config = _from_pretrained(AutoConfig, name)
    if getattr(config, "quantization_config", None):
        raise CircuitsError(f"{name} is already quantized. Load it as it is, or quantize the original.")
    if not set(keep_layers) <= set(range(config.num_hidden_layers)):
        raise CircuitsError(f"The layers to keep must lie within 0 to {config.num_hidden_layers - 1}.")
    return {"quantization_config": BitsAndBytesConfig(**arguments)}


def _adapter_base(name: str) -> str | None:
    """The base model, if `name` is a PEFT adapter."""
    try:
        config = find_adapter_config_file(name)
    except (OSError, ValueError):
        return None  # loading it will say why
    if not config:
        return None
    if not find_spec("peft"):
        raise CircuitsError(
            f"{name} is an adapter, which needs peft: pip install '.[adapters]' in a clone of circuits."
        )
    if not _holds(name, "adapter_model.safetensors"):
        raise CircuitsError(f"{name} has no adapter_model.safetensors. Pickled weights are not read.")
    return json.loads(Path(config).read_text(encoding="utf-8"))["base_model_name_or_path"]


def _holds(name: str, file: str) -> bool:
    return bool(cached_file(name, file, _raise_exceptions_for_missing_entries=False))


def _from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise CircuitsError(
            f"Cannot load {name}: {str(error).splitlines()[0]} "
            "Give a folder with safetensors weights or a hub id; a gated model needs `hf auth login`."
        ) from error
