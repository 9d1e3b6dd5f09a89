"""Each of the self-test's checks of addresses must notice a planted fault of its kind."""

import contextlib
import functools
import sys

import pytest
import torch

from pageweave.selftest import checks
from pageweave.selftest.outcomes import Status
from selftest_support import ForkedMachine, run_alone

pytestmark = pytest.mark.once
CHECKS = {check.name: check for check in checks.CHECKS}

# Each of these runs in the job's process, so what it replaces need not be put back.


def writes_go_to_a_copy():
    real, copies = torch.Tensor.data_ptr, []

    def data_ptr(tensor):
        if tensor.is_cuda and sys._getframe(1).f_code.co_name == "__torch_dispatch__":
            copies.append(tensor := tensor.clone())
        return real(tensor)

    torch.Tensor.data_ptr = data_ptr


def subclasses_get_another_address():
    real = torch.Tensor.data_ptr
    torch.Tensor.data_ptr = lambda self: real(self) if type(self) is torch.Tensor else real(other())

    @functools.cache
    def other():
        return torch.zeros(1 << 20).cuda()


def replays_do_nothing():
    torch.cuda.CUDAGraph.replay = lambda self: None


def means_cannot_move():
    real = torch.Tensor.mean
    torch.Tensor.mean = lambda *arguments: torch.from_dlpack(real(*arguments))


def interrupts_keep_memory():
    from pageweave.selftest.jobs.addresses import crashes

    real, kept = crashes._interrupt, []

    def interrupt(*arguments):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            if len(kept) < 44:
                kept.append(torch.from_dlpack(torch.empty(1 << 18, device="cuda")))
        return real(*arguments)

    crashes._interrupt = interrupt


def the_error_names_no_line():
    from pageweave.selftest.jobs.addresses import illegal_accesses

    illegal_accesses.__file__ = "elsewhere.py"


@pytest.mark.parametrize(
    ("plant", "name", "cause"),
    [
        (writes_go_to_a_copy, "wrong_values", "inside torch dispatch: the write was lost"),
        (subclasses_get_another_address, "illegal_accesses", "subclass: the kernel read wrong"),
        (replays_do_nothing, "graphs", "the graph's copy is wrong"),
        (means_cannot_move, "false_shortages", "results of reductions: OutOfMemoryError"),
        (interrupts_keep_memory, "crashes", "interrupted launches: OutOfMemoryError"),
        (the_error_names_no_line, "no_host_pages", "does not say who took the addresses"),
    ],
)
def test_a_planted_fault_fails_its_check(plant, name, cause, tmp_path):
    # Triton does not support an M40, which saves compiling.
    tested = ForkedMachine(tmp_path, "card:m40")
    tested.plant, tested.versions["triton"] = plant, "3.2.0"
    outcome = CHECKS[name].run(tested)
    assert outcome.status is Status.FAILED
    assert cause in outcome.detail


def test_a_driver_without_host_pages_is_no_failure(tmp_path):
    results = run_alone(ForkedMachine(tmp_path, "driver:11040"), "host_pages", "illegal_accesses")
    for check in results.values():
        assert (check["status"], check["workaround"]) == ("fallback", None)
        assert "stay on the GPU" in check["detail"]


def test_the_checks_pass_under_the_option_that_is_advised(tmp_path):
    tested = ForkedMachine(tmp_path, "crash:cuMemcpyDtoDAsync")
    results = run_alone(tested, "host_pages", "host_operators", "illegal_accesses")
    assert results["host_pages"]["workaround"] == "host_pages:off"
    assert results["host_operators"]["status"] == "not applicable"
    assert results["illegal_accesses"]["status"] == "passed"
    assert results["illegal_accesses"]["options"] == ["host_pages:off"]
