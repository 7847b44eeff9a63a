"""The process that runs the model: it reads jobs as JSON lines, and writes a JSON line for each.

A job joins the batch as soon as there is room, and leaves it as soon as it ends.
"""

from __future__ import annotations

import json
import os
import queue
import signal
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from aupair_dspy.local.decoder import Decoder
from aupair_dspy.local.row import Row


class Worker:
    """Holds the model, the rows under way in the order of their slots, and the rows that wait."""

    def __init__(self, folder: Path, cores: int) -> None:
        self.decoder = Decoder(folder, cores, 2**30 * max(0.1, float(os.environ.get("AUPAIR_LOCAL_MEMORY_GB", 1))))
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # "<|im_end|>" in a user's text stays text.
        self.rows: list[Row] = []
        self.waiting = deque[Row]()

    def serve(self, jobs: queue.SimpleQueue[dict[str, Any]]) -> None:
        """Take jobs and write a token of each, for ever."""
        while True:
            while not (jobs.empty() and (self.rows or self.waiting)):
                self._accept(jobs.get())
            while self.waiting and self.decoder.make_room(len(self.waiting[0].prompt) + self.waiting[0].limit):
                row = self.waiting.popleft()
                row.unread = row.prompt[self.decoder.add(row.prompt) :]
                self.rows.append(row)
            self._step()

    def _accept(self, job: dict[str, Any]) -> None:
        try:
            row = Row(job, self.tokenizer, self.decoder.context)
        except (TypeError, ValueError) as error:  # Text that is no Unicode must not end the other callers' jobs.
            return _reply(job["id"], error=f"{type(error).__name__}: {error}")
        if len(row.prompt) < self.decoder.context:
            return self.waiting.append(row)
        message = f"The prompt has {len(row.prompt)} tokens, and the model reads {self.decoder.context}."
        return _reply(job["id"], overflow=message)

    def _step(self) -> None:
        logits = self.decoder.step([row.unread.pop(0) for row in self.rows])
        for slot, row in reversed(list(enumerate(self.rows))):
            if not row.unread:
                row.write(logits[slot])
            if row.result is not None:
                _reply(row.job["id"], **row.result)
                self.decoder.remove(slot)
                self.rows[slot] = self.rows[-1]
                self.rows.pop()


def _reply(key: int, **result: Any) -> None:
    try:
        print(json.dumps({"id": key, **result}), flush=True)
    except BrokenPipeError:
        os._exit(0)


def main() -> None:
    """Serve until the parent closes the pipe or dies."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends this at once, and so frees every waiting thread.
    jobs = queue.SimpleQueue[dict[str, Any]]()

    def listen() -> None:
        for line in sys.stdin:
            jobs.put(json.loads(line))
        os._exit(0)  # An orderly exit would wait for the rows under way.

    threading.Thread(target=listen, daemon=True).start()
    Worker(Path(sys.argv[1]), int(sys.argv[2])).serve(jobs)


if __name__ == "__main__":
    main()
