"""One job under way: its tokens, how the next one is picked, and when it ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

_START, _END = "<|im_start|>", "<|im_end|>"
_random = np.random.default_rng()


class Row:
    """A job, which has the fields of `runner.Job`, and `id`.

    Attributes:
        limit: The most tokens that it may write.
        unread: The tokens that the model has yet to read before it can write on.
        result: The fields of `runner.Written`, once it has ended.
    """

    def __init__(self, job: Mapping[str, Any], tokenizer: Tokenizer, context: int) -> None:
        self.job, self._tokenizer = job, tokenizer
        markers: list[Any] = [tokenizer.token_to_id(name) for name in (_START, _END, "<|endoftext|>")]
        start, end, _ = markers
        self._ends = set(markers)
        self.prompt: list[int] = []
        for role, text in job["turns"]:
            self.prompt += [start, *self._tokens(f"{role}\n{text}"), end, *self._tokens("\n")]
        self.prompt += [start, *self._tokens(f"assistant\n{job['opening']}")]
        self._choices = {choice: [*self._tokens(choice), end] for choice in job["choices"]}
        self._avoided = [self._tokens(text) for text in job["avoid"]]
        self.limit: int = min(
            max(map(len, self._choices.values()), default=job["max_tokens"]), context - len(self.prompt)
        )
        self.unread: list[int] = []
        self.output: list[int] = []
        self.result: dict[str, Any] | None = None

    def write(self, logits: np.ndarray) -> None:
        """Pick the next token, and end the row if that completes it."""
        place = len(self.output)
        if self._choices:
            allowed = sorted({tokens[place] for tokens in self._choices.values()})
            self.output.append(allowed[self._pick(logits[allowed])])
            self._choices = {text: found for text, found in self._choices.items() if found[place] == self.output[-1]}
            if len(self._choices) == 1 or len(self.output) >= self.limit:
                choice, tokens = next(iter(self._choices.items()))
                self.output = tokens[:-1]
                self._end(choice, truncated=False)
        else:
            for *before, token in self._avoided:
                if self.output[place - len(before) :] == before:
                    logits[token] = -np.inf
            self.output.append(self._pick(logits))
            self._end_if_complete()
        self.unread = self.output[-1:]

    def _pick(self, logits: np.ndarray) -> int:
        if not self.job["temperature"]:
            return int(logits.argmax())
        count = min(self.job["top_k"] or len(logits), len(logits))
        best = np.argpartition(logits, -count)[-count:]
        best = best[np.argsort(-logits[best])]
        odds = np.exp((logits[best] - logits[best[0]]).astype(float) / self.job["temperature"])
        odds[odds.cumsum() - odds > self.job["top_p"] * odds.sum()] = 0
        return int(_random.choice(best, p=odds / odds.sum()))

    def _end_if_complete(self) -> None:
        repeated = loop_length(self.output)
        text = self._tokenizer.decode(self.output[: len(self.output) - repeated])
        cuts = [text.index(stop) for stop in self.job["stop"] if stop in text]
        if cuts or repeated or self.output[-1] in self._ends:
            self._end(text[: min(cuts, default=None)], truncated=False)
        elif len(self.output) >= self.limit:
            self._end(text, truncated=True)

    def _end(self, text: str, *, truncated: bool) -> None:
        usage = {"input_tokens": len(self.prompt), "output_tokens": len(self.output)}
        self.result = {"text": text, "truncated": truncated, **usage}

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def loop_length(tokens: Sequence[int]) -> int:
    """Return how many of the last tokens only repeat a block before them, or 0 if that does not look like a runaway.

    A runaway is one block at least three times in a row, over at least 48 tokens.
    """
    for period in range(1, min(len(tokens) // 3, 100) + 1):
        span = max(3 * period, 48)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return span - period
    return 0
