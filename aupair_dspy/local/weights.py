"""Downloads a model and converts it to an ONNX graph with int8 weights, once."""

from __future__ import annotations

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from aupair_dspy.errors import SetupError

logger = logging.getLogger(__name__)

_SHORT_NAMES = {size.lower(): f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
_PACKAGES = ("huggingface_hub", "ml_dtypes", "onnx", "onnxruntime", "safetensors", "tokenizers")
_SOURCES = ("config.json", "tokenizer.json", "*.safetensors")
_LAYOUT = "onnx-1"  # Change this when a conversion would write something else.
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
    """Name the cache folder so that a model retrained in place is converted again.

    Journals know the model by this name, so the stamp must stay as it is.
    """
    from platformdirs import user_cache_path

    files = sorted(file for pattern in _SOURCES for file in Path(model).glob(pattern))
    stamp = [3, model, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]]
    digest = hashlib.sha256(json.dumps(stamp).encode()).hexdigest()[:12]
    return user_cache_path("aupair") / "models" / _LAYOUT / f"{Path(model).name}-{digest}"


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


def _tensors(source: Path) -> Callable[[str], np.ndarray]:
    """Return a function that reads one tensor by its short name, so that the whole model is never held as floats."""
    import ml_dtypes  # noqa: F401 - teaches numpy bfloat16
    from safetensors import safe_open

    files: list[Any] = [safe_open(file, "numpy") for file in source.glob("*.safetensors")]
    homes = {name.removeprefix("model.").removesuffix(".weight"): (f, name) for f in files for name in f.keys()}  # noqa: SIM118
    homes.setdefault("lm_head", homes["embed_tokens"])
    return lambda short: np.asarray(homes[short][0].get_tensor(homes[short][1]), np.float32)


def _convert(source: Path, target: Path) -> None:
    config = _read_config(source)
    if lacking := [pattern for pattern in _SOURCES if not any(source.glob(pattern))]:
        raise SetupError(f"{source} has no {' and no '.join(lacking)}. Name {_SUPPORTED}.")
    from tokenizers import Tokenizer

    from aupair_dspy.local import graph

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    if tokenizer.token_to_id("<|im_end|>") is None:
        raise SetupError(f"{source} does not use the ChatML format. Name {_SUPPORTED}.")
    logger.info("Converting the model to int8. This happens once.")
    heads = config["num_attention_heads"]
    config["context"] = config["max_position_embeddings"]
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
    target.mkdir()
    graph.write(config, _tensors(source), target / "model.onnx")
    (target / "config.json").write_text(json.dumps(config), encoding="utf-8")
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")
