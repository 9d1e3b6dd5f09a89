"""A sample of the grid of `make docs-figures FIGURES=advice`: each error's setting is followed."""

import pytest
import torch

from harness import OURS, in_child
from suite import advice
from workloads import common

P40, CAPPED, LITTLE_RAM, NO_VMM = advice.MACHINES
NONE, CHECKPOINTS, AUTO, SMALL_HOST, LIMITED = advice.OPTIONS

# What the first error has to say, and then its outlook.
EXPECTED = {
    ("loading", P40, NONE): ("On the GPU: weights 1.8", "may finish"),
    ("optimizer state", CAPPED, AUTO): ("gradients", "finishes"),
    ("optimizer state", LITTLE_RAM, NONE): ("train fewer of its weights", "none"),
    ("checkpoints", P40, SMALL_HOST): ("host_limit is 1.00 GiB", "finishes"),
    ("logits", P40, CHECKPOINTS): (",lean:on,", "finishes"),
    ("attention", CAPPED, AUTO): ("attention matrices", "finishes"),
    ("long prompt", CAPPED, NONE): ("KV cache", "finishes"),
    ("long prompt", LITTLE_RAM, NONE): ("Use shorter inputs", "none"),
    ("one large tensor", P40, LIMITED): ("larger than the whole card", "may finish"),
    ("holes", NO_VMM, NONE): ("Memory is fragmented", "may finish"),
}


@pytest.fixture(scope="module")
def outcomes():
    return dict(zip(EXPECTED, advice.measure(list(EXPECTED)), strict=True))


@pytest.mark.since(2, 5)
@pytest.mark.parametrize("case", EXPECTED, ids=", ".join)
def test_one_setting_finishes_the_job_or_none_does(outcomes, case):
    found, (words, outlook) = outcomes[case], EXPECTED[case]
    assert found["outlooks"] == [outlook], found["errors"]
    assert found["is_true"]
    assert found["finished"] == (outlook != "none")
    [error] = found["errors"]
    assert words in error
    assert "batch" not in error
    assert ("lean:on" in error) == (case[0] in ("logits", "attention"))
    assert len(error.splitlines()) <= 6


class Foreign(torch.optim.AdamW):
    """An optimizer that is not PyTorch's own, and so may keep less state."""


@pytest.mark.parametrize(
    ("kind", "words"), [(torch.optim.AdamW, "No setting"), (Foreign, "provided that")]
)
@in_child(conf=f"{OURS},ram:2G", card="memory:1G")
def test_a_job_is_given_up_only_for_state_that_is_sure_to_come(kind, words):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, False, "cuda") for _ in range(10)))
    optimizer = kind(model.parameters())
    with pytest.raises(torch.cuda.OutOfMemoryError, match=words):
        common.step(model(torch.empty(64, 4096, device="cuda")).sum(), optimizer)
