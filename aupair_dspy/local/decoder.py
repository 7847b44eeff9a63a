"""Runs the model on a changing batch of rows, and remembers what it has read, so that no prefix is read twice."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from cachetools import LRUCache

MOST_ROWS = 32
# Attention keeps 80 kB a token for the 360M model.
_BATCH_BYTES = 3 * 2**30  # Only the part that rows reach becomes resident.
_BLOCK = 4  # Tokens are remembered this many at a time.
_CHUNK = 256  # And read at most this many at a time.


class Decoder:
    """The attention state of the rows under way, which fill the first slots.

    Attributes:
        lengths: How many tokens the row in each slot has read.
    """

    def __init__(self, folder: Path, cores: int, memory_bytes: float = 2**30) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores
        options.enable_mem_pattern = False  # No two steps have the same shape.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self._sizes = 2 * config["num_hidden_layers"], config["num_key_value_heads"], config["head_dim"]
        self._memory = LRUCache[int, np.ndarray](memory_bytes, getsizeof=lambda block: block.nbytes)
        self._state = self._allocate(_CHUNK)
        self.context: int = config["context"]
        self.lengths: list[int] = []

    def make_room(self, length: int) -> bool:
        """Make room for one more row that may grow to `length`, and return whether there is any."""
        _, slots, _, capacity, _ = self._state.shape
        if length > capacity or (not self.lengths and slots < MOST_ROWS):
            state = self._allocate(length)
            if state.shape[1] <= len(self.lengths):
                return False
            for slot, used in enumerate(self.lengths):
                state[:, slot, :, :used] = self._state[:, slot, :, :used]
            self._state = state
        return len(self.lengths) < len(self._state[0])

    def add(self, tokens: Sequence[int]) -> int:
        """Start a row in the next slot, and return how many of its tokens it has read: all but the last few."""
        slot, keys = len(self.lengths), [0]
        for start in range(0, len(tokens) - _BLOCK, _BLOCK):
            keys.append(hash((keys[-1], *tokens[start : start + _BLOCK])))
        row = self._state[:, slot]
        blocks = {key: row[:, :, _BLOCK * place : _BLOCK * (place + 1)] for place, key in enumerate(keys[1:])}
        self.lengths.append(0)
        for key, block in blocks.items():
            if key not in self._memory:
                break
            block[:] = self._memory[key]
            self.lengths[slot] += _BLOCK
        while len(tokens) - self.lengths[slot] > _BLOCK:
            self._run(slot, [tokens[self.lengths[slot] : -1][:_CHUNK]])
        for key, block in reversed(blocks.items()):  # So that a prefix is forgotten after what follows it.
            if self._memory.get(key) is None:
                self._memory[key] = block.copy()
        return self.lengths[slot]

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        """Have every row read one token, and return each row's logits for the next."""
        return self._run(0, [[token] for token in tokens])

    def remove(self, slot: int) -> None:
        """End a row. The last row moves into its slot."""
        used = self.lengths.pop()
        if slot < len(self.lengths):
            for layer in self._state:  # Slices of one layer cannot overlap, so numpy makes no copy in between.
                layer[slot, :, :used] = layer[len(self.lengths), :, :used]
            self.lengths[slot] = used

    def _allocate(self, length: int) -> np.ndarray:
        layers, heads, size = self._sizes
        capacity = -(-length // _CHUNK) * _CHUNK
        slots = min(MOST_ROWS, max(1, _BATCH_BYTES // (4 * layers * heads * size * capacity)))
        return np.zeros((layers, slots, heads, capacity, size), np.float32)

    def _run(self, first: int, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        rows = slice(first, first + len(tokens))
        lengths = np.array(self.lengths[rows], np.int32) + len(tokens[0])
        inputs = {"tokens": np.array(tokens, np.int64), "last": lengths - 1, "total": np.array(lengths.max())}
        binding = self._session.io_binding()
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("logits")
        for number, state in enumerate(self._state[:, rows]):
            place = ("cpu", 0, np.float32, state.shape, state.ctypes.data)
            binding.bind_input(f"past{number}", *place)
            binding.bind_output(f"present{number}", *place)
        self._session.run_with_iobinding(binding)
        self.lengths[rows] = lengths.tolist()
        return np.asarray(binding.get_outputs()[0].numpy())
