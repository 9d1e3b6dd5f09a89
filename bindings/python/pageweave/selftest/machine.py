"""The machine under test: what is known about it so far, and how to ask it more."""

import importlib.util
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from . import problems, processes, settings, simulation
from .outcomes import Figure, Outcome, Status

PROBE_SECONDS, JOB_SECONDS, COMPILING_SECONDS = 40, 120, 600
# The jobs take up to 300 MiB, and PyTorch's libraries load kernels beside them.
NEEDED_BYTES = 512 * 2**20
BUSY = "End other programs on the GPU, or choose another with CUDA_VISIBLE_DEVICES."
_PROBES = f"{__package__}.probes"


def version_of(package: str) -> str | None:
    """Only its numbers, since a local build can carry any name in its version."""
    if not importlib.util.find_spec(package):
        return None
    # Triton is distributed under several names.
    for name in (package, f"pytorch-{package}"):
        for distribution in metadata.distributions(name=name):
            found = re.match(r"\d+(\.\d+)*", distribution.version)
            return found[0] if found else "unknown"
    return "unknown"


def failure(reply: processes.Reply, advice: str = "") -> Outcome:
    return Outcome(
        Status.FAILED, reply.problem, advice=advice, timed_out=reply.timed_out, output=reply.output
    )


def failure_without_pageweave(reply: processes.Reply, advice: str) -> Outcome:
    """What PyTorch's libraries take of the GPU differs too much to be known beforehand."""
    if problems.is_lack_of_memory(reply.problem):
        return Outcome(Status.NOT_RUN, f"the GPU is too full: {reply.problem}", advice=BUSY)
    return failure(reply, advice)


class Machine:
    def __init__(self, scratch: Path, time_limit: float | None = None) -> None:
        self.simulated = simulation.is_active()
        self.variables = settings.environment(scratch)
        self.time_limit = time_limit
        # The workarounds in force: the user's, and then those for the failures so far.
        self.options = settings.workarounds_of_user()
        self.gpu: dict[str, Any] = {}
        self.versions = {name: version_of(name) for name in ("pageweave", "torch", "triton")}
        # The job's results on PyTorch's allocator, for each kind of kernel.
        self.references: dict[str, Any] = {}

    def ask(
        self, task: str, need: str, seconds: float, setting: str = "", **arguments: Any
    ) -> processes.Reply:
        """Runs the task in a new process. `need` is what the simulator would have to supply."""
        variables = self.variables | ({"PYTORCH_CUDA_ALLOC_CONF": setting} if setting else {})
        supplied = need if self.simulated else None
        return processes.run(task, arguments, variables, self.time_limit or seconds, supplied)

    def probe(self, name: str, need: str = "data", **arguments: Any) -> processes.Reply:
        return self.ask("probes:run", need, PROBE_SECONDS, name=f"{_PROBES}.{name}", **arguments)

    def probe_cost_model(self, name: str) -> tuple[str, Any]:
        """The GPU that is modelled, and the probe's answer there, or None if it cannot be had."""
        try:
            profile = simulation.model_for(self.gpu["name"], self.gpu["capability"])
            variables = simulation.environment_of_model(profile, self.variables)
        except (ImportError, FileNotFoundError):
            return "", None
        arguments = {"name": f"{_PROBES}.{name}"}
        reply = processes.run("probes:run", arguments, variables, PROBE_SECONDS, "data")
        return profile.upper(), reply.answer

    def count(self, name: str, value: float, unit: str) -> Figure:
        source = "simulator" if self.simulated else "gpu"
        return Figure(name, round(value, 1), unit, source, self.gpu["name"])

    def timing(self, name: str, value: float, unit: str) -> Figure:
        source = "cost model" if self.simulated else "gpu"
        return Figure(name, round(value, 2), unit, source, self.gpu["name"])
