"""Downloads a model and converts it to CTranslate2 int8, once."""

from __future__ import annotations

import hashlib
import json
import logging
import shutil
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from aupair_dspy.errors import SetupError

logger = logging.getLogger(__name__)

_SHORT_NAMES = {size.lower(): f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
_PACKAGES = ("ctranslate2", "filelock", "huggingface_hub", "platformdirs", "safetensors", "tokenizers")
_SOURCES = ("config.json", "tokenizer.json", "*.safetensors")
_LAYOUT = 3  # Raise this when a conversion would write something else.
_SUPPORTED = "a Llama-architecture chat model in ChatML format, such as SmolLM2"


def full_name(model: str | Path) -> str:
    """Return the hub name for a short name, the absolute path for a folder, and any other name as it is."""
    if str(model).lower() in _SHORT_NAMES:
        return _SHORT_NAMES[str(model).lower()]
    folder = Path(model).expanduser()
    return str(folder.resolve()) if model and folder.is_dir() else str(model)


def converted(model: str) -> Path:
    """Return the folder that holds the converted model, making it first if need be.

    Once it exists, the network is not used. The folder appears whole or not at all.

    Raises:
        SetupError: The `local` extra is missing, or the model cannot be fetched or is of another kind.
    """
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise SetupError(f"The embedded model needs {', '.join(missing)}. In a clone, run: pip install '.[local]'")
    from filelock import FileLock

    target = _place(model)
    if target.is_dir():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.is_dir():
            draft = Path(f"{target}.partial")
            shutil.rmtree(draft, ignore_errors=True)  # Left by a conversion that was interrupted.
            _convert(_fetch(model), draft)
            draft.rename(target)
    return target


def _place(model: str) -> Path:
    """Name the cache folder so that a model retrained in place is converted again."""
    from platformdirs import user_cache_path

    files = sorted(file for pattern in _SOURCES for file in Path(model).glob(pattern))
    stamp = [_LAYOUT, model, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]]
    digest = hashlib.sha256(json.dumps(stamp).encode()).hexdigest()[:12]
    return user_cache_path("aupair") / "models" / f"{Path(model).name}-{digest}"


def _fetch(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_absolute() and Path(model).is_dir():
        return Path(model)
    logger.info("Downloading %s. This happens once.", model)
    try:
        # The small file first, so that a model of another kind is refused before gigabytes arrive.
        _read_config(Path(snapshot_download(model, allow_patterns=["config.json"])))
        return Path(snapshot_download(model, allow_patterns=list(_SOURCES)))
    except SetupError:
        raise
    except Exception as error:  # The hub client's errors share no base class.
        raise SetupError(
            f"{model!r} is not a folder and could not be downloaded ({type(error).__name__}: {error}). Check the "
            'network, or name "135M", "360M", "1.7B" or a folder that holds the model.'
        ) from error


def _read_config(source: Path) -> dict[str, Any]:
    if not (source / "config.json").is_file():
        raise SetupError(f"{source} has no config.json. Name {_SUPPORTED}.")
    config: dict[str, Any] = json.loads((source / "config.json").read_bytes())
    extras = ("rope_scaling", "rope_interleaved", "attention_bias", "mlp_bias", "quantization_config")
    rope = config.get("rope_parameters") or {}
    if (
        config.get("model_type") != "llama"
        or any(map(config.get, extras))
        or rope.get("rope_type", "default") != "default"
    ):
        raise SetupError(f"The embedded engine runs only {_SUPPORTED}. Serve {source} with Ollama or vLLM instead.")
    return {**config, **rope}


def _read_tensors(source: Path) -> dict[str, Any]:
    from safetensors import deserialize

    tensors = {}
    for file in source.glob("*.safetensors"):
        for name, tensor in deserialize(file.read_bytes()):  # type: ignore[no-untyped-call]
            data = tensor.pop("data")
            if tensor["dtype"] == "BF16":  # numpy lacks this type, which is the upper half of a float32.
                values: Any = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
            else:
                values = np.frombuffer(data, {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]]).astype(np.float32)
            tensors[name.removeprefix("model.").removesuffix(".weight")] = values.reshape(tensor["shape"])
    return tensors


def _convert(source: Path, target: Path) -> None:
    config = _read_config(source)
    if lacking := [pattern for pattern in _SOURCES if not any(source.glob(pattern))]:
        raise SetupError(f"{source} has no {' and no '.join(lacking)}. Name {_SUPPORTED}.")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    if tokenizer.token_to_id("<|im_end|>") is None:
        raise SetupError(f"{source} does not use the ChatML format. Name {_SUPPORTED}.")
    logger.info("Converting the model to int8. This happens once.")
    spec = _spec(config, _read_tensors(source))
    spec.register_vocabulary([tokenizer.id_to_token(i) or f"<unused{i}>" for i in range(config["vocab_size"])])
    spec.config.bos_token, spec.config.eos_token, spec.config.unk_token = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    spec.config.add_attribute("context", config["max_position_embeddings"])
    spec.validate()
    target.mkdir()
    spec.save(str(target))
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")


def _spec(config: dict[str, Any], tensors: dict[str, Any]) -> Any:
    from ctranslate2 import specs

    heads = config["num_attention_heads"]
    shared_heads = config.get("num_key_value_heads", heads)
    spec = specs.TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        heads,
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config.get("rope_theta", 10_000),
        num_heads_kv=None if shared_heads == heads else shared_heads,
    )
    # On x86 without VNNI, sums of full int8 products overflow. The 135M and 360M models bear that, but the 1.7B model
    # writes noise, so wide models give up a bit.
    quantize = partial(_quantize, largest=127 if config["hidden_size"] < 1024 else 63)
    decoder = spec.decoder
    decoder.scale_embeddings = False
    quantize(decoder.embeddings, tensors["embed_tokens"])
    quantize(decoder.projection, tensors.get("lm_head", tensors["embed_tokens"]))
    decoder.layer_norm.gamma = tensors["norm"]
    for index, layer in enumerate(decoder.layer):
        at, attention = f"layers.{index}", layer.self_attention
        attention.layer_norm.gamma = tensors.pop(f"{at}.input_layernorm")
        quantize(attention.linear[0], np.concatenate([tensors.pop(f"{at}.self_attn.{x}_proj") for x in "qkv"]))
        quantize(attention.linear[1], tensors.pop(f"{at}.self_attn.o_proj"))
        layer.ffn.layer_norm.gamma = tensors.pop(f"{at}.post_attention_layernorm")
        quantize(layer.ffn.linear_0, tensors.pop(f"{at}.mlp.gate_proj"))
        quantize(layer.ffn.linear_0_noact, tensors.pop(f"{at}.mlp.up_proj"))
        quantize(layer.ffn.linear_1, tensors.pop(f"{at}.mlp.down_proj"))
    return spec


def _quantize(layer: Any, weights: Any, *, largest: int) -> None:
    """Give a layer its weights as int8, with each row scaled to reach `largest`."""
    layer.weight_scale = (largest / np.maximum(np.abs(weights).max(axis=1), 1e-9)).astype(np.float32)
    layer.weight = np.rint(weights * layer.weight_scale[:, None]).astype(np.int8)
