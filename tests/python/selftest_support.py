"""Running `pageweave selftest` on the simulator, as a command or from processes that are forked."""

import json
import os
from unittest import mock

import harness
from pageweave.selftest import checks, child, machine, processes, report
from pageweave.selftest.outcomes import Outcome, Status
from pageweave.selftest.sequence import Sequence


def by_name(found):
    return {check["name"]: check for check in found["checks"]}


def selftest(*arguments, card="", conf=harness.NATIVE, **variables):
    """Returns the finished command, its report, and the report's checks by name."""
    command = ("-m", "pageweave", "selftest", "--json", *arguments)
    done = harness.python(*command, conf=conf, card=card, check=False, **variables)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    assert done.returncode == (found["verdict"] != "passed"), done.stderr
    return done, found, by_name(found)


def _answer(order, setting, plant):
    # As in a notebook, since torch has been imported already.
    if setting:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
    if plant:
        plant()
    return child.answer(order)


class ForkedMachine(machine.Machine):
    """Its jobs start from a process that has imported torch, which saves most of their time."""

    def __init__(self, scratch, card):
        with mock.patch.object(machine.simulation, "is_active", return_value=True):
            super().__init__(scratch)
        self.card, self.forks = card, True
        # A function that plants a defect in a job's process.
        self.plant = None
        self.variables = harness.environment(harness.NATIVE, card)
        self.gpu = self.probe("driver:identity", "calls").answer

    def ask(self, task, need, seconds, setting="", **arguments):
        if task == "probes:run" or not self.forks:
            return super().ask(task, need, seconds, setting, **arguments)
        order = {"task": task, "arguments": arguments, "simulation": need}
        request = (_answer, order, setting, self.plant)
        reply, _ = harness.call(*request, conf=harness.NATIVE, card=self.card)
        return processes.Reply(**reply)


def run_alone(tested, *names):
    """Runs these checks as if those that they need had passed. Returns the report's, by name."""
    sequence = Sequence(tested, print)
    sequence.outcomes = dict.fromkeys(checks.NAMES, Outcome(Status.PASSED))
    outcomes = {each.name: sequence.run(each) for each in checks.CHECKS if each.name in names}
    return by_name(report.build(tested, outcomes))
