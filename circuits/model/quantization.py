"""INT8 and NF4 through bitsandbytes, and the two of its defaults that would corrupt results."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from torch.nn import Module

from circuits.errors import CircuitsError

FORMATS = ("int8", "nf4")


def settings(quantize: str, dtype: str, keep_layers: Iterable[int] = ()) -> dict[str, Any]:
    """The arguments of a `BitsAndBytesConfig` that leaves `keep_layers` unquantized."""
    if quantize not in FORMATS:
        raise CircuitsError(f"Unknown quantization {quantize!r}. Use {' or '.join(FORMATS)}.")
    if not find_spec("bitsandbytes"):
        raise CircuitsError("Quantizing needs bitsandbytes: pip install '.[quantize]' in a clone of circuits.")
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    # The list serves both formats, takes full paths, and replaces a default that holds lm_head.
    kept = [f"model.layers.{layer}" for layer in sorted(keep_layers)]
    return (nf4 if quantize == "nf4" else {"load_in_8bit": True}) | {"llm_int8_skip_modules": ["lm_head", *kept]}


def format_of(module: Module) -> str | None:
    """How bitsandbytes stores this one module's weight, if it does."""
    weight: Any = module._parameters.get("weight")
    kind = type(weight).__name__
    return "int8" if kind == "Int8Params" else weight.quant_type if kind == "Params4bit" else None


def precision_of(bridge: Any) -> str:
    """The dtype, or the quantized format and the layers that it spares."""
    formats = [set(filter(None, map(format_of, block.modules()))) for block in bridge.blocks]
    if name := "+".join(sorted(set().union(*formats))):
        kept = [str(layer) for layer, found in enumerate(formats) if not found]
        return f"{name} except layer{'s' * (len(kept) > 1)} {', '.join(kept)}" if kept else name
    if (quantizer := getattr(bridge.original_model, "hf_quantizer", None)) and quantizer.pre_quantized:
        return quantizer.quantization_config.quant_method.value
    return str(bridge.original_model.get_input_embeddings().weight.dtype).removeprefix("torch.")


def keep_readable(model: Module) -> None:
    """On some CPUs a first pass repacks 4-bit weights, after which they read as garbage and pass no gradient."""
    module: Any
    for module in model.modules():
        if format_of(module) not in (None, "int8"):
            module.support_avx512bf16_for_cpu = False
            module.state_dict()  # undoes a repacking that has already happened


def mixes_rows(model: Module) -> bool:
    """INT8 picks its outlier columns from all the tokens of a pass, so a prompt's result depends on the others."""
    modules: Iterable[Any] = model.modules()
    return any(format_of(module) == "int8" and module.state.threshold > 0 for module in modules)


def weight_bytes(model: Module) -> int:
    """The memory that the weights take, their quantization scales included."""
    total = sum(weight.nbytes for weight in model.parameters())
    module: Any
    for module in model.modules():
        if found := format_of(module):
            total += 4 * module.out_features if found == "int8" else module.weight.quant_state.absmax.nbytes
    return total


@contextmanager
def restored(quantized: Any, original: Any, layers: Iterable[int]) -> Iterator[None]:
    """Inside the `with` block, these layers of one bridge use the projections of the other."""
    with ExitStack() as stack:
        for layer in layers:
            for ours, theirs in zip(*(_projections(b.blocks[layer]) for b in (quantized, original)), strict=True):
                stack.callback(ours.set_original_component, ours.original_component)
                ours.set_original_component(theirs.original_component)
        yield


def _projections(block: Any) -> list[Any]:
    parts = block.attn.submodules | block.mlp.submodules
    return [part for name, part in parts.items() if not name.endswith("norm")]
