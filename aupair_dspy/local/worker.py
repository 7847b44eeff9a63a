"""The process that runs the model: it reads jobs as JSON lines, batches them, and writes a JSON line for each.

It is run by path and imports nothing from this package, so that it starts without loading DSPy.
"""

from __future__ import annotations

import json
import math
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MOST_ROWS = 16
_MOST_TOKENS = 2000  # Of prompts in a batch. Attention keeps 250 kB a token for the 360M model.
# Only the length of a batch's shortest prompt is read at once. The rest is fed a token a step, and beyond this many
# steps a batch of its own is cheaper.
_MOST_SPREAD = 48
_GATHER_SECONDS = 0.05
_START, _END = "<|im_start|>", "<|im_end|>"


@dataclass(eq=False)
class Row:
    """A job under way. `job` has the fields of `runner.Job`, and `id`."""

    job: dict[str, Any]
    prompt: list[str]
    limit: int
    output: list[int] = field(default_factory=list)
    done: bool = False

    @property
    def settings(self) -> tuple[Any, ...]:
        """What CTranslate2 sets for a whole batch."""
        return self.job["temperature"], self.job["top_k"], self.job["top_p"], self.job["avoid"]


def next_batch(waiting: Sequence[Row]) -> list[Row]:
    """Return the largest batch of like rows that holds the oldest one, so that no row starves."""
    oldest = waiting[0]
    if oldest.job["choices"]:
        return [oldest]
    alike = [row for row in waiting if row.settings == oldest.settings and not row.job["choices"]]
    size = len(oldest.prompt)
    floors = sorted({len(row.prompt) for row in alike if 0 <= size - len(row.prompt) <= _MOST_SPREAD})
    windows = ([row for row in alike if 0 <= len(row.prompt) - floor <= _MOST_SPREAD] for floor in floors)
    return max(windows, key=len)[: max(1, min(_MOST_ROWS, _MOST_TOKENS // size))]


def loop_length(tokens: Sequence[int]) -> int:
    """Return how many of the last tokens only repeat a block before them, or 0 if that does not look like a runaway.

    A runaway is one block at least three times in a row, over at least 48 tokens.
    """
    for period in range(1, min(len(tokens) // 3, 100) + 1):
        span = max(3 * period, 48)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return span - period
    return 0


class Worker:
    """Holds the model and the rows that wait for it."""

    def __init__(self, folder: Path, cores: int) -> None:
        import ctranslate2
        from tokenizers import Tokenizer

        # Two batches side by side beat one batch on twice the threads, above all on a busy machine.
        self.lanes = min(cores, 2)
        self.generator = ctranslate2.Generator(
            str(folder), compute_type="int8", inter_threads=self.lanes, intra_threads=cores // self.lanes
        )
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # "<|im_end|>" in a user's text stays text.
        self.context = json.loads((folder / "config.json").read_bytes())["context"]
        self.ends = [i for i in map(self.tokenizer.token_to_id, (_START, _END, "<|endoftext|>")) if i is not None]
        self.waiting: list[Row] = []
        self.arrival = threading.Condition()
        self.gathering = threading.Lock()
        self.writing = threading.Lock()

    def accept(self, job: dict[str, Any]) -> None:
        """Queue a job, or refuse it at once if it leaves no room for an answer."""
        prompt: list[str] = []
        for role, text in job["turns"]:
            prompt += [_START, *self._tokens(f"{role}\n{text}"), _END, *self._tokens("\n")]
        prompt += [_START, *self._tokens(f"assistant\n{job['opening']}")]
        row = Row(job, prompt, min(job["max_tokens"], self.context - len(prompt)))
        if len(prompt) >= self.context:
            self._reply(row, overflow=f"The prompt has {len(prompt)} tokens, and the model reads {self.context}.")
            return
        with self.arrival:
            self.waiting.append(row)
            self.arrival.notify()

    def serve(self) -> None:
        """Run one batch after another, for ever."""
        while True:
            batch = self._gather()
            try:
                self._choose(batch[0]) if batch[0].job["choices"] else self._generate(batch)
            except Exception as error:  # Whatever it is, the callers must hear of it or they would wait for ever.
                for row in batch:
                    if not row.done:
                        self._reply(row, error=f"{type(error).__name__}: {error}")

    def _gather(self) -> list[Row]:
        with self.gathering:
            with self.arrival:
                self.arrival.wait_for(lambda: self.waiting)
            seen = 0
            while seen < len(self.waiting) < _MOST_ROWS:  # Callers come in bursts: let the burst end.
                seen = len(self.waiting)
                time.sleep(_GATHER_SECONDS)
            with self.arrival:
                batch = next_batch(self.waiting)
                if len(batch) > _MOST_ROWS // 2 and self.lanes > 1 and not self.generator.num_active_batches:
                    batch = sorted(batch, key=lambda row: len(row.prompt))[: len(batch) // 2]  # Half for the idle lane.
                self.waiting = [row for row in self.waiting if row not in batch]
            return batch

    def _generate(self, batch: list[Row]) -> None:
        prompts = [row.prompt for row in batch]
        shortest, longest = min(map(len, prompts)), max(map(len, prompts))
        # The batch's common prefix is read once. It is not kept, as CTranslate2's cache never evicts.
        shared = next((i for i in range(shortest) if len({prompt[i] for prompt in prompts}) > 1), shortest - 1)
        temperature, top_k, top_p, avoid = batch[0].settings
        self.generator.generate_batch(
            [prompt[shared:] for prompt in prompts],
            static_prompt=prompts[0][:shared] or None,
            cache_static_prompt=False,
            include_prompt_in_result=False,
            max_length=longest + max(row.limit for row in batch),
            end_token=self.ends,
            suppress_sequences=[self._tokens(text) for text in avoid] or None,
            sampling_temperature=temperature or 1.0,
            sampling_topk=top_k if temperature else 1,
            sampling_topp=top_p,
            callback=lambda step: self._advance(batch[step.batch_id], step.token_id),
        )
        if not all(row.done for row in batch):
            raise RuntimeError("CTranslate2 ended a batch early.")

    def _advance(self, row: Row, token: int) -> bool:
        """Take a row's next token. A finished row is answered at once, without waiting for its batch."""
        row.output.append(token)
        repeated = loop_length(row.output)
        text = self.tokenizer.decode(row.output[: len(row.output) - repeated])
        cuts = [text.index(stop) for stop in row.job["stop"] if stop in text]
        if cuts or repeated or token in self.ends:
            self._reply(row, text=text[: min(cuts, default=None)], truncated=False)
        elif len(row.output) >= row.limit:
            self._reply(row, text=text, truncated=True)
        return row.done

    def _choose(self, row: Row) -> None:
        """Pick among the choices by the model's odds for each, a token at a time."""
        left = {choice: [*self._tokens(choice), _END] for choice in row.job["choices"]}
        prompt, temperature = list(row.prompt), row.job["temperature"]
        while len(left) > 1:
            options = sorted({tokens[0] for tokens in left.values()})
            token = options[0]
            if len(options) > 1:
                odds = self._odds(prompt, options)
                weights = [math.exp((odd - max(odds)) / (temperature or 1e-9)) for odd in odds]
                token = random.choices(options, weights)[0] if temperature else options[odds.index(max(odds))]
            prompt.append(token)
            left = {choice: tokens[1:] for choice, tokens in left.items() if tokens[0] == token}
        row.output = self.tokenizer.encode(choice := next(iter(left))).ids
        self._reply(row, text=choice, truncated=False)

    def _odds(self, prompt: list[str], tokens: list[str]) -> list[float]:
        import numpy as np

        [result] = self.generator.generate_batch(
            [prompt], include_prompt_in_result=False, max_length=1, return_end_token=True, return_logits_vocab=True
        )
        logits = np.array(result.logits[0][0]).ravel()
        return [float(logits[self.tokenizer.token_to_id(token)]) for token in tokens]

    def _tokens(self, text: str) -> list[str]:
        tokens: list[str] = self.tokenizer.encode(text, add_special_tokens=False).tokens
        return tokens

    def _reply(self, row: Row, **result: Any) -> None:
        row.done = True
        usage = {"input_tokens": len(row.prompt), "output_tokens": len(row.output)}
        with self.writing:
            try:
                sys.stdout.write(json.dumps({"id": row.job["id"], **result, **usage}) + "\n")
                sys.stdout.flush()
            except BrokenPipeError:
                os._exit(0)


def main() -> None:
    """Serve until the parent closes the pipe or dies."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends this at once, and so frees every waiting thread.
    worker = Worker(Path(sys.argv[1]), int(sys.argv[2]))
    for _ in range(worker.lanes):
        threading.Thread(target=worker.serve, daemon=True).start()
    for line in sys.stdin:
        worker.accept(json.loads(line))
    os._exit(0)  # An orderly exit would wait for the batches under way.


if __name__ == "__main__":
    main()
