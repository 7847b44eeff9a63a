"""Runs a domain's `check`, `verify` and `score` as Ray tasks.

Ray keeps its worker processes between tasks, and with them each one's sandbox. It also runs a task again whose worker
or node has died. Nothing here starts a cluster.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dspy

from aupair_dspy.domain import Domain
from aupair_dspy.errors import AuPairError, DataError, OutageError, SetupError
from aupair_dspy.profile import profile_of
from aupair_dspy.run.cluster.connection import connection
from aupair_dspy.run.cluster.remote import Parcel, Reply, pickled, work

logger = logging.getLogger(__name__)

_POLL_SECONDS, _QUIET_SECONDS = 1.0, 60.0
_SECRET_NAME = re.compile("(KEY|TOKEN|SECRET|PASSWORD)$", re.I)
_SHORTEST_SECRET = 12
_ALIKE = "Give every node the same packages, modules and files, at the same paths, and a database's PGPASSWORD."


class Cluster:
    """The nodes that judge for one domain: those that had CPUs when it was adopted, and so are checked."""

    def __init__(self, ray: Any) -> None:
        self.domain: Domain | None = None
        self.cpus = 0
        self._ray, self._task = ray, ray.remote(num_cpus=1, max_retries=3)(work)
        self._closed = False
        # Any use of Ray after its shutdown would start a new cluster.
        self._using = threading.Lock()
        self._pending: set[Any] = set()
        self._seen: dict[str, Any] = {}
        self._seen_at = 0.0

    def adopt(self, domain: Domain) -> None:
        """Judge for this domain from now on. Raises `SetupError` unless every node can load it."""
        sent = copy.copy(domain) if type(domain).__module__.startswith("aupair_domains.") else domain
        if sent is not domain:  # Ours never read their training set, which can be large.
            sent.examples = None
        blob = pickled(sent, "The domain or metric")
        for name, secret in os.environ.items():
            if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET and os.fsencode(secret) in blob:
                raise SetupError(
                    f"The domain or metric holds the value of {name}, which Ray could write to disk. "
                    "Read it from the environment inside the function, and set it on the nodes."
                )
        nodes = {id: node for id, node in self._alive(age=0).items() if node["Resources"].get("CPU", 0) >= 1}
        if not nodes:
            raise SetupError("The Ray cluster has no node with a CPU. Add workers, or wait until they have joined.")
        self._names = {id: f"{node['NodeManagerAddress']} ({id[:8]})" for id, node in nodes.items()}
        self.cpus = sum(int(node["Resources"]["CPU"]) for node in nodes.values())
        with self._open() as ray:
            self._parcel = Parcel(hashlib.sha256(blob).hexdigest(), Path.cwd(), version("aupair-dspy"), ray.put(blob))
        self._profile, self._unproven, self._at_home = profile_of(type(domain)), True, set[str]()
        for reply in self._ask(None, (), everywhere=True):
            if reply.kind != "done":
                raise SetupError(f"The Ray node {reply.node} cannot load the domain: {reply.value}. {_ALIKE}")
        self.domain = domain

    def call(self, method: str, fields: Any, *others: Any) -> Any:
        """Return what the domain's method returns for an example or for inputs, and raise what it raises.

        `check` runs on every node, as does the first `score`. A method that turns out to call a model
        runs in this process from then on, where the caps and the keys are.

        Raises:
            OutageError: Workers kept dying, or no node is left.
            SetupError: The method works in this process and fails on a node.
        """
        here = functools.partial(getattr(self.domain, method), fields, *others)
        if method in self._at_home or getattr(type(self.domain), method) is Domain.check:
            return here()
        everywhere = method == "check" or (method == "score" and self._unproven)
        self._unproven &= method != "score"
        replies = self._ask(method, (self._without_password(fields), *others), everywhere=everywhere)
        faults = [reply for reply in replies if reply.kind != "done"]
        if not faults:
            return replies[0].value
        fault = faults[0]
        if fault.kind == "outage":
            raise OutageError(f"On the Ray node {fault.node}: {fault.value}.")
        if fault.kind == "needs a model":
            with self._using:
                if method not in self._at_home:
                    logger.warning("The domain's %s calls a model, so it runs here, under the caps.", method)
                self._at_home.add(method)
            return here()
        # An error that comes up here too is the example's or the domain's, and is raised as it would be without Ray.
        if len(faults) == len(replies):
            try:
                here()
            except SetupError:  # This machine needs no sandbox of its own.
                if fault.kind == "bad data":
                    raise DataError(f"{fault.value}.") from None
                raise
        raise SetupError(f"Scoring works elsewhere, but fails on the Ray node {fault.node}: {fault.value}. {_ALIKE}")

    def close(self) -> None:
        """Drop the tasks that are under way, and make no more."""
        with self._using:
            self._closed = True
            for ref in list(self._pending):
                self._ray.cancel(ref)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with self._using:
            if self._closed or not self._ray.is_initialized():
                raise AuPairError("The run was stopped.")
            yield self._ray

    def _alive(self, *, age: float = _POLL_SECONDS) -> dict[str, Any]:
        """Return the living nodes by id. All who wait share one look, up to `age` seconds old."""
        with self._open() as ray:
            if time.monotonic() >= self._seen_at + age:
                self._seen = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
                self._seen_at = time.monotonic()
            return self._seen

    def _without_password(self, fields: Any) -> Any:
        hidden = self._profile.with_places(dict(fields), self._profile.hide)
        if isinstance(fields, dspy.Example):
            return dspy.Example(hidden).with_inputs(*fields._input_keys or ())
        return hidden

    def _ask(self, method: str | None, arguments: tuple[Any, ...], *, everywhere: bool) -> list[Reply]:
        """Return the reply of any one node, or of each that is still alive."""
        blob = pickled(arguments, "An example or an answer")
        names = self._names
        choices = [[id] for id in names] if everywhere else [list(names)]
        with self._open():
            tasks = [self._task.options(label_selector={"ray.io/node-id": f"in({','.join(ids)})"}) for ids in choices]
            refs = [task.remote(self._parcel, method, blob) for task in tasks]
            futures = [ref.future() for ref in refs]
            self._pending.update(refs)
        replies = [self._reply(*each) for each in zip(refs, futures, choices, strict=True)]
        self._pending.difference_update(refs)
        if not any(replies):
            raise OutageError("Every Ray node that this run began with is gone. Run it again to go on with new ones.")
        return [reply for reply in replies if reply]

    def _reply(self, ref: Any, future: Any, nodes: Sequence[str]) -> Reply | None:
        """Wait for a task. Return `None` once all its nodes are gone, when Ray may keep it queued for ever."""
        warn_at = time.monotonic() + _QUIET_SECONDS
        while not wait([future], _POLL_SECONDS).done:
            if self._alive().keys().isdisjoint(nodes):
                with self._open() as ray:
                    ray.cancel(ref)
                return None
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                logger.warning("Still waiting for Ray. `ray status` shows whether other work holds its CPUs.")
        errors, name = self._ray.exceptions, self._names[nodes[0]] if len(nodes) == 1 else "in use"
        try:
            reply: Reply = future.result()
        except (errors.RayTaskError, errors.RaySystemError, errors.RuntimeEnvSetupError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise SetupError(f"The Ray node {name} cannot run aupair-dspy ({cause}). Install it there.") from None
        except errors.RayError as error:
            if self._alive(age=0).keys().isdisjoint(nodes):
                return None
            return Reply("outage", f"its workers kept dying ({type(error).__name__})", name)
        return reply._replace(node=self._names[reply.node])


def adopt(domain: Domain) -> None:
    """Have the cluster of the work under way, if there is one, judge for this domain."""
    if (cluster := dspy.settings.get("aupair_cluster")) is not None:
        cluster.adopt(domain)


def judging_for(domain: Domain) -> Cluster | None:
    """Return the cluster of the work under way, if it has adopted this domain."""
    cluster: Cluster | None = dspy.settings.get("aupair_cluster")
    return cluster if cluster is not None and cluster.domain is domain else None


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Judge on the Ray cluster at `address`, or with `None` in this process. The check of examples names the domain.

    A connection of the user's is used and left open. Ours ends with its last user, as Ray kills a process whose cluster
    goes away.

    Raises:
        SetupError: Ray is not installed, or the cluster cannot be reached.
    """
    with contextlib.ExitStack() as stack:
        cluster = None
        if address is not None:
            cluster = Cluster(stack.enter_context(connection(address)))
            stack.callback(cluster.close)
        with dspy.context(aupair_cluster=cluster):
            yield
