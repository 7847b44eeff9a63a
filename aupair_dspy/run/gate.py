"""The gate on a model: every request is counted, capped, retried and journaled here.

DSPy's callbacks cannot veto a request and its own retries are invisible, so the gate is a subclass of the model.
"""

from __future__ import annotations

import asyncio
import copy
import functools
import json
import logging
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import dspy
from dspy._vendor.lm15.serde import request_to_dict, response_from_dict, response_to_dict
from dspy.clients.requests import build_request

from aupair_dspy.plain import digest
from aupair_dspy.run import faults
from aupair_dspy.run.account import Account, CappedError, Usage
from aupair_dspy.run.fingerprint import endpoint
from aupair_dspy.run.prices import FRAMING_TOKENS, Prices, bounded_tariff

logger = logging.getLogger(__name__)

LONGEST_PAUSE = 60.0
"""Seconds. A longer `Retry-After` is not waited for: the usual retries run out, and the error is raised."""
OUTAGE = 8
"""Failures in a row that make reaching the cap an outage rather than the end of the budget."""
_POLL = 0.005
_refuse_temperature: set[tuple[str, str]] = set()


@dataclass
class Tab:
    """What one piece of work, such as an attempt, has spent.

    Attributes:
        name: Names the work in the journal, the same in every run.
        failure: An outage or a cap that the work met, kept in case the user's code swallows it.
    """

    account: Account
    name: str = ""
    phase: str = ""
    usages: list[Usage] = field(default_factory=list)
    failure: Exception | None = None
    repeats: Counter[str] = field(default_factory=Counter)

    @classmethod
    def inside_current(cls, prices: Prices) -> Tab:
        """Return a tab on the account of the work under way, so that a portfolio within a compile obeys its caps."""
        outer = dspy.settings.get("aupair_tab")
        if outer is None:
            return cls(Account(prices=prices))
        return cls(outer.account, outer.name, outer.phase, repeats=outer.repeats)

    @property
    def usage(self) -> Usage:
        """The total so far."""
        return Usage.total(self.usages)

    @contextmanager
    def charged(self, **settings: Any) -> Iterator[None]:
        """Charge calls on the configured model, and on any `gated` one, to this tab."""
        outer, before = dspy.settings.get("aupair_tab"), len(self.usages)
        self.failure = None
        try:
            with gating(aupair_tab=self, **settings):
                yield
        except Exception:
            if self.failure is None:
                raise
        finally:
            if outer is not None and outer is not self:
                outer.usages.extend(self.usages[before:])
        if self.failure is not None:
            raise self.failure


def gating(**settings: Any) -> AbstractContextManager[None]:
    """Return a `dspy.context` in which the configured model is `gated`. That is quick inside another such context."""
    context: AbstractContextManager[None] = dspy.context(lm=gated(dspy.settings.lm), **settings)
    return context


def gated(lm: Any, *, draw: str | None = None) -> Any:
    """Return `lm` behind the gate. It shares the original's engine and history.

    Args:
        lm: A model; anything else is returned as it is, for DSPy to complain about.
        draw: Tells this draw from others of the same request in DSPy's cache.
    """
    if not isinstance(lm, dspy.BaseLM) or (isinstance(lm, _Gate) and draw is None):
        return lm
    twin: Any = copy.copy(lm)
    if not isinstance(lm, _Gate):
        twin.__class__ = _gated_class(twin.__class__)
        twin.allowed_retries, twin.num_retries, twin.draw = lm.num_retries, 0, None
    twin.draw = draw or twin.draw
    return twin


@functools.cache
def _gated_class(base: type) -> type:
    return type(base.__name__, (_Gate, base), {})


class _Gate(dspy.BaseLM):
    allowed_retries: int
    draw: str | None

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        with _noting_failure() as tab:
            call = _Call(self, tab, prompt, options)
            for pause in call.pauses():
                if pause:
                    time.sleep(pause)
                    continue
                with call.sending():
                    call.result = super().__call__(call.prompt, **call.options)
            return call.result

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        with _noting_failure() as tab:
            call = _Call(self, tab, prompt, options)
            for pause in call.pauses():
                if pause:
                    await asyncio.sleep(pause)
                    continue
                with call.sending():
                    call.result = await super().acall(call.prompt, **call.options)
            return call.result

    def update_history(self, entry: dict[str, Any]) -> None:
        call = dspy.settings.aupair_call
        call.entry = entry
        with dspy.context(disable_history=call.disable_history):
            super().update_history(entry)  # type: ignore[no-untyped-call]


@contextmanager
def _noting_failure() -> Iterator[Tab]:
    tab: Tab = dspy.settings.get("aupair_tab") or Tab(Account())
    try:
        yield tab
    except Exception as error:
        if not faults.is_about_the_prompt(error):
            tab.failure = error
        raise


class _Call:
    """One request on its way through the gate, whether the caller waits by sleeping or by awaiting."""

    def __init__(self, lm: _Gate, tab: Tab, prompt: Any, options: dict[str, Any]) -> None:
        self.lm, self.prompt = lm, options.pop("request", prompt)
        self.tab, self.account = tab, tab.account
        self.server = (lm.model, endpoint(lm, options))
        # DSPy's cache key leaves out the endpoint, so two servers with one model name would share answers.
        rollout = options.get("rollout_id", lm.kwargs.get("rollout_id"))
        self.options = {**options, "rollout_id": digest(self.server, lm.draw, rollout)}
        self.disable_history, self.tracker = dspy.settings.disable_history, dspy.settings.usage_tracker
        self.result: Any = None
        self.entry: dict[str, Any] = {}
        self.error: Exception | None = None
        self.done, self.cached = False, True
        self.retries, self.backoff, self.number = 0, 0.0, 0
        self.key = self._replay() if self.account.journal.recording else ""

    def _replay(self) -> str:
        is_text = isinstance(self.prompt, str)
        request = digest(self.prompt if is_text else request_to_dict(self.prompt), self.options["rollout_id"])
        self.tab.repeats[request] += 1
        key = digest(self.tab.name, request, self.tab.repeats[request])
        if record := self.account.replies.get(key):
            self.result, self.done = record["reply"] if is_text else response_from_dict(record["reply"]), True
            self.tab.usages.append(replace(Usage(**record["usage"]), calls=0, cost=0.0))
        return key

    def pauses(self) -> Iterator[float]:
        """Yield seconds to wait, or 0 when the request is admitted and to be sent, until it is answered."""
        while not self.done:
            try:
                self.number = self.account.admit(self._worst, self.tab.phase) or 0
            except CappedError:
                if self.error and (not self.account.answered or self.account.failures >= OUTAGE):
                    raise self.error from None
                raise
            yield 0.0 if self.number else _POLL
            if self.backoff:
                yield self.backoff
                self.backoff = 0.0

    @functools.cached_property
    def _worst(self) -> float:
        if self.account.max_cost is None:
            return 0.0
        tariff = bounded_tariff(self.lm, self.account.prices)
        is_text = isinstance(self.prompt, str)
        request = build_request(self.lm, self.prompt, self._generation_options()) if is_text else self.prompt
        # No tokenizer makes more tokens than bytes.
        size = len(json.dumps(request_to_dict(request), ensure_ascii=False).encode())
        prompt_tokens = min(size + FRAMING_TOKENS * (len(request.messages) + 1), tariff.context or float("inf"))
        return tariff.worst(prompt_tokens, request.config.max_tokens or tariff.longest_reply or 0)

    def _generation_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in ("rollout_id", "cache", "n")}

    def add_usage(self, model: str, usage: dict[str, Any]) -> None:
        """Act as DSPy's usage tracker, which hears of every answer but a cache hit."""
        self.cached = False
        if self.tracker is not None:
            self.tracker.add_usage(model, usage)

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Surround one try at the admitted request. An error worth another try is swallowed."""
        if self.server in _refuse_temperature and self._temperature not in (None, self.lm.kwargs.get("temperature")):
            self.prompt = replace(
                self.prompt, config=replace(self.prompt.config, temperature=self.lm.kwargs.get("temperature"))
            )
        try:
            with dspy.context(aupair_call=self, usage_tracker=self, disable_history=False):
                yield
        except BaseException as error:
            unsure, rate_limited = faults.may_be_billed(error), faults.is_rate_limit(error)
            self.account.fail(self.number, error, unsure=unsure, rate_limited=rate_limited)
            self.tab.usages.append(Usage(calls=1, asked=int(faults.is_about_the_prompt(error))))
            if not isinstance(error, Exception) or not self._worth_retrying(error):
                raise
        else:
            self._settle()

    @property
    def _temperature(self) -> float | None:
        return None if isinstance(self.prompt, str) else self.prompt.config.temperature

    def _worth_retrying(self, error: Exception) -> bool:
        self.error = error
        if faults.is_about_temperature(error) and self._temperature not in (None, self.lm.kwargs.get("temperature")):
            _refuse_temperature.add(self.server)
            return True
        if not faults.is_transient(error) or self.retries >= max(self.lm.allowed_retries, self.account.retries):
            return False
        asked = faults.retry_after(error)
        jitter = random.uniform(0.5, 1.0) * min(0.25 * 2**self.retries, LONGEST_PAUSE)
        self.backoff = jitter + (asked if 0 < asked <= LONGEST_PAUSE else 0.0)
        self.retries += 1
        level = logging.WARNING if self.backoff > 3 else logging.INFO
        logger.log(level, "%s: %s. Trying again in %.0f s.", self.lm.model, type(error).__name__, self.backoff)
        return True

    def _settle(self) -> None:
        responses = self.entry.get("response", ())
        responses = responses if isinstance(responses, tuple) else (responses,)
        self.cached = self.cached and bool(responses)
        read = sum(response.usage.input_tokens or 0 for response in responses)
        written = sum(response.usage.output_tokens or 0 for response in responses)
        worth, price = self.entry.get("cost"), self.account.prices.get(self.lm.model)
        if price is not None:
            worth = (read * price[0] + written * price[1]) / 1e6
        if self.account.max_cost is not None:
            if not read:  # The provider did not say what it used, so only the worst case is safe.
                worth = self._worst
            elif worth is None:
                worth = bounded_tariff(self.lm, self.account.prices).worst(read, written)
        cost = 0.0 if self.cached else worth
        usage = Usage(int(not self.cached), cost or 0.0, 1, worth or 0.0, int(worth is None), read, written)
        self.tab.usages.append(usage)
        self.done = True
        reply = response_to_dict(self.result) if self.key and not isinstance(self.prompt, str) else self.result
        self.account.answer(
            self.number, self.tab.phase, cost=cost, cached=self.cached, key=self.key, reply=reply, usage=vars(usage)
        )
