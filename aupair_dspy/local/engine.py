"""The DSPy engines of the embedded model."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from dspy import lm15

from aupair_dspy.local.answer import Steps, answer
from aupair_dspy.local.runner import Job, Written, submit
from aupair_dspy.local.task import read_task, text_of


@dataclass(frozen=True)
class _Named:
    """An engine holds only its model's name, so that copying and saving it is free."""

    model: str

    def dump_state(self) -> dict[str, Any]:
        """Return what DSPy saves for an LM that is pinned to a predictor."""
        return {"model": self.model}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a saved engine."""
        return cls(state["model"])


class Engine(_Named):
    """Answers blocking calls."""

    def complete(self, request: lm15.Request) -> lm15.Response:
        """Answer one request, batched with whatever else is under way."""
        steps = respond(request)
        step = next(steps)
        while isinstance(step, Job):
            step = steps.send(submit(self.model, step).result())
        return step

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        """Send the whole answer as one chunk."""
        yield from lm15.response_to_events(self.complete(request))


class AsyncEngine(_Named):
    """Answers async calls, without holding a thread for each."""

    async def complete(self, request: lm15.Request) -> lm15.Response:
        """Answer one request, batched with whatever else is under way."""
        steps = respond(request)
        step = next(steps)
        while isinstance(step, Job):
            queued = await asyncio.to_thread(submit, self.model, step)  # It blocks while the model loads.
            step = steps.send(await asyncio.wrap_future(queued))
        return step

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:
        """Send the whole answer as one chunk."""
        for event in lm15.response_to_events(await self.complete(request)):
            yield event


def respond(request: lm15.Request) -> Generator[Job | lm15.Response, Written, None]:
    """Yield each job that the request needs, to be sent its result, and last of all the response.

    The outputs share `max_tokens`. Once it is spent, each remaining value gets one token, so the reply still parses.
    """
    settings = _settings(request.config)
    task = read_task(request)
    steps = answer(task, settings) if task else _plain(request, settings)
    read, spent, truncated = 0, 0, False
    try:
        job = next(steps)
        while True:
            left = max(1, settings.max_tokens - spent)
            written = yield replace(job, max_tokens=min(job.max_tokens, left))
            read, spent = read + written.input_tokens, spent + written.output_tokens
            truncated |= written.truncated and job.max_tokens >= left
            job = steps.send(written.text)
    except StopIteration as end:
        text = end.value
    yield lm15.Response(
        id=None,
        model=request.model,
        message=lm15.Message.assistant(text),
        finish_reason="length" if truncated else "stop",
        usage=lm15.Usage(input_tokens=read, output_tokens=spent, total_tokens=read + spent),
    )


def _settings(config: lm15.Config) -> Job:
    given = {name: getattr(config, name) for name in ("max_tokens", "temperature", "top_k", "top_p")}
    return Job((), stop=tuple(config.stop), **{name: value for name, value in given.items() if value is not None})


def _plain(request: lm15.Request, settings: Job) -> Steps[str]:
    system = request.system or ""
    if not isinstance(system, str):
        system = text_of(system)
    turns = [("system", system or "You are a helpful AI assistant.")]
    for message in request.messages:
        turns.append(({"developer": "system", "tool": "user"}.get(message.role, message.role), text_of(message.parts)))
    opening = turns.pop()[1] if turns[-1][0] == "assistant" else ""
    return (yield replace(settings, turns=tuple(turns), opening=opening))
