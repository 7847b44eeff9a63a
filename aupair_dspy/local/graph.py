"""A Llama model as an ONNX graph with int8 weights, which reads some tokens of each row and scores the next one.

Its inputs are `tokens` (rows by count), `last` (each row's last position), `total` (the longest row's length), and the
attention state `past0`, `past1` and so on: the keys, then the values, of each layer. It updates those in place as
`present0`, `present1` and so on, and gives `logits`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_CONTRIB = "com.microsoft"


def write(config: Mapping[str, Any], weights: Callable[[str], np.ndarray], file: Path) -> None:
    """Save the graph, with its weights in a file beside it. `weights` returns a tensor by its short name."""
    graph = _Graph(config, weights)
    graph.build()
    states = range(2 * config["num_hidden_layers"])
    typed = helper.make_tensor_value_info
    inputs = [typed("tokens", TensorProto.INT64, ["rows", "count"]), typed("last", TensorProto.INT32, ["rows"])]
    inputs += [typed("total", TensorProto.INT32, [])] + [typed(f"past{i}", TensorProto.FLOAT, None) for i in states]
    outputs = [typed(name, TensorProto.FLOAT, None) for name in ("logits", *(f"present{i}" for i in states))]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    body = helper.make_graph(graph.nodes, "llama", inputs, outputs)
    model = helper.make_model(body, opset_imports=opsets, ir_version=10)
    for name, values in graph.constants.items():
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, file, save_as_external_data=True, location="weights.bin")


class _Graph:
    def __init__(self, config: Mapping[str, Any], weights: Callable[[str], np.ndarray]) -> None:
        self.config, self.weights = config, weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        size = config["head_dim"]
        angles = np.outer(
            np.arange(config["context"]), config.get("rope_theta", 10_000) ** -(np.arange(0, size, 2) / size)
        )
        self.rotation = [self.name(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]

    def build(self) -> None:
        table, scales = _int8(self.weights("embed_tokens"), 127)
        rows = self.op("Cast", self.op("Gather", table, "tokens"), to=TensorProto.FLOAT)
        x = self.op("Mul", rows, self.op("Gather", scales[:, None], "tokens"))
        for layer in range(self.config["num_hidden_layers"]):
            at = f"layers.{layer}"
            x = self.op("Add", x, self.attention(self.norm(x, f"{at}.input_layernorm"), layer))
            x = self.op("Add", x, self.mlp(self.norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp"))
        final = self.norm(self.op("Gather", x, np.array(-1), axis=1), "norm")
        self.nodes.append(helper.make_node("Identity", self.linear(final, ["lm_head"]), ["logits"]))

    def attention(self, x: str, layer: int) -> str:
        at, output, slots = f"layers.{layer}.self_attn", f"attention{layer}", (2 * layer, 2 * layer + 1)
        [packed] = self.linear(x, [f"{at}.{part}_proj" for part in "qkv"])
        node = helper.make_node(
            "GroupQueryAttention",
            [packed, "", "", *(f"past{i}" for i in slots), "last", "total", *self.rotation],
            [output, *(f"present{i}" for i in slots)],
            domain=_CONTRIB,
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=self.config["num_key_value_heads"],
            do_rotary=1,
        )
        self.nodes.append(node)
        return self.linear(output, [f"{at}.o_proj"])[0]

    def mlp(self, x: str, at: str) -> str:
        gate, up = self.linear(x, [f"{at}.gate_proj"], [f"{at}.up_proj"])
        hidden = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.linear(hidden, [f"{at}.down_proj"])[0]

    def norm(self, x: str, name: str) -> str:
        return self.op("SimplifiedLayerNormalization", x, self.weights(name), epsilon=self.config["rms_norm_eps"])

    def linear(self, x: str, *stacks: Sequence[str]) -> list[str]:
        """Multiply by each stack of matrices. Each token has its own scale, so no row affects another."""
        peak = self.op("Max", self.op("ReduceMax", self.op("Abs", x), np.array([-1])), np.float32(1e-9))
        step, zero = np.float32(1 / 127), np.uint8(128)
        small = self.op("QuantizeLinear", self.op("Div", x, peak), step, zero)
        # On x86 without VNNI, sums of full int8 products overflow. The 135M and 360M models bear that, but the 1.7B
        # model writes noise, so wide models give up a bit.
        largest = 127 if self.config["hidden_size"] < 1024 else 63
        products = []
        for names in stacks:
            matrix, scales = _int8(np.concatenate([self.weights(name) for name in names]), largest)
            product = self.op("MatMulIntegerToFloat", small, matrix.T, step, scales, zero, domain=_CONTRIB)
            products.append(self.op("Mul", product, peak))
        return products

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, list(map(self.name, inputs)), [output], **attributes))
        return output

    def name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name


def _int8(matrix: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a matrix as whole numbers up to `largest`, and the size of a step in each row."""
    steps = (np.maximum(np.abs(matrix).max(axis=1), 1e-9) / largest).astype(np.float32)
    return np.rint(matrix / steps[:, None]).astype(np.int8), steps
