"""A real Ray cluster of two nodes on loopback, and domains that its workers can import.

As a script it starts the cluster and prints its address. A line of input kills the second node; the end stops both.
"""

import os
import signal
import sys
import time
from pathlib import Path

from aupair_domains.code import CodeRepair, LocalSandbox
from aupair_dspy import SetupError


def node():
    return os.environ.get("NODE", "driver")


class Logged(CodeRepair):
    """Notes who scores. The first process to score an answer after a file `kill` appears is killed as it does so."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def score(self, example, prediction):
        import psutil  # Ray brings it.

        verdict = super().score(example, prediction)
        sandboxes = [child.pid for child in psutil.Process().children()]
        with (self.folder / "scored").open("a") as log:
            log.write(" ".join(map(str, [node(), os.getpid(), *sandboxes])) + "\n")
        try:
            (self.folder / "kill").rename(self.folder / f"killed-{os.getpid()}")
        except FileNotFoundError:
            return verdict
        return os.kill(os.getpid(), signal.SIGKILL)


class OldKernel(LocalSandbox):
    """As if the second node could not isolate programs."""

    def run(self, job):
        if node() == "two":
            raise SetupError("This machine cannot isolate model-written programs.")
        return super().run(job)


def stuck_on_two(example, prediction):
    """A metric that never ends on the second node, once the check of examples is over."""
    if node() == "two" and prediction.answer.startswith("wrong"):
        Path("stuck").touch()
        time.sleep(600)
    return prediction.answer == example.answer


def main(folder):
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with no dashboard and no usage statistics, this server asks cloud metadata addresses where it is running.
    Node.start_api_server = lambda *arguments, **options: None
    cluster, nodes = Cluster(), []
    try:
        for name in ("one", "two"):
            (home := folder / name).mkdir()
            os.environ.update(NODE=name, HOME=str(home), PYTHONPATH=f"{home}{os.pathsep}{Path(__file__).parent}")
            settings = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
            if name == "one":
                timing = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
                settings["_system_config"] = timing | {"health_check_failure_threshold": 3}
            nodes.append(cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", **settings))
        print(cluster.address, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(nodes[1], allow_graceful=False)
            sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
