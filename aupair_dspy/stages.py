"""The caps that a compile has planned for, one after the other, and the plan that each gave. See docs/formats.md."""

from __future__ import annotations

import contextlib
from pathlib import Path

from aupair_dspy.errors import StorageError
from aupair_dspy.plan import Plan, read_state
from aupair_dspy.run.account import Account
from aupair_dspy.run.journal import Record

COURSE = 4
"""Raise it in any release that asks for other attempts, given the same answers: its runs cannot retrace older ones."""

Caps = tuple[int, float | None]


class Stages:
    """Works out and records what a compile under `caps` has to do.

    A run first retraces its course under each earlier cap, which costs nothing, so a raised cap only adds rounds. An
    unfinished stage whose cap has been lowered is planned again. Stages of another course cannot be retraced, so one
    stage takes over from them.

    Args:
        saved: The portfolio's file. Journals of the first course have their plan nowhere else.

    Attributes:
        kept: The plan that these caps have already given, if any. Then nothing is due.
        due: The records of the stages to go through. One that takes over says what it `inherits`.
    """

    def __init__(self, account: Account, caps: Caps, saved: Path | None) -> None:
        self._account, self._journal = account, account.journal
        self._plans = {number: record.get("plan") for number, record in self._journal.past("finished").items()}
        past = list(self._journal.past("stage").values())
        inherits = any(not _is_ours(record) or "inherits" in record for record in past)
        if saved is not None:
            self._adopt(past, saved)
        if past and past[-1]["id"] not in self._plans and _exceeds(caps_of(past[-1]), caps):
            past.pop()
        self.kept = self.plan(past[-1]["id"]) if past and not _exceeds(caps, caps_of(past[-1])) else None
        self.due: list[Record] = []
        if self.kept is not None:
            return
        for record in past:
            self.due = [*self.due, record] if _is_ours(record) else []
        if inherits and not self.due:
            self._take_over(past, caps)
        if not self.due or _exceeds(caps, caps_of(self.due[-1])):
            self._begin(self.due or past, caps)

    def plan(self, number: int) -> Plan | None:
        """Return the plan that a stage ended with, if it has been kept."""
        state = self._plans.get(number)
        return None if state is None else Plan.from_state(state)

    def finish(self, number: int, plan: Plan) -> None:
        """Record the end of a stage. A plan that rests on no answer is not kept, as the set-up may yet be mended."""
        if self._journal.recording and self._plans.get(number) is None:
            self._plans[number] = plan.dump_state() if self._account.answered else None
            self._journal.append("finished", number, plan=self._plans[number])

    def _begin(self, before: list[Record], caps: Caps, **more: object) -> None:
        number = before[-1]["id"] + 1 if before else 0
        record = {"max_calls": caps[0], "max_cost": caps[1], "course": COURSE, **more}
        self._journal.append("stage", number, **record)
        self.due.append({"id": number, **record})

    def _take_over(self, past: list[Record], caps: Caps) -> None:
        """Begin a stage under the last one's caps, or lower ones. If that one ended, this one has the same plan."""
        mined = next(reversed(list(self._journal.past("mined"))), None)
        heritage = {"attempts": len(self._journal.past("attempt")), "mined": mined}
        lowered = not past or _exceeds(caps_of(past[-1]), caps)
        self._begin(past, caps if lowered else caps_of(past[-1]), inherits=heritage)
        if past and (plan := self.plan(past[-1]["id"])):
            self.finish(self.due[-1]["id"], plan)

    def _adopt(self, past: list[Record], saved: Path) -> None:
        """Keep the saved portfolio as the plan of the last finished stage, if that is what it is."""
        ended = [record for record in past if record["id"] in self._plans]
        if ended and "course" not in ended[-1] and self._plans[ended[-1]["id"]] is None:
            with contextlib.suppress(StorageError):
                plan = Plan.from_state(read_state(saved))
                calls, sent = sum(plan.summary.calls.values()), self._account.calls
                if calls == sent or (0 < calls < sent and ended[-1] is not past[-1]):
                    self.finish(ended[-1]["id"], plan)


def caps_of(stage: Record) -> Caps:
    """Return a stage's `max_calls` and `max_cost`."""
    return stage["max_calls"], stage["max_cost"]


def _is_ours(stage: Record) -> bool:
    return bool(stage.get("course") == COURSE)


def _exceeds(one: Caps, other: Caps) -> bool:
    return one[0] > other[0] or (other[1] is not None and (one[1] is None or one[1] > other[1]))
