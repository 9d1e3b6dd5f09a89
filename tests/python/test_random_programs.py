"""Random programs must equal the CPU's results, on a GPU of less than half their size.

PAGEWEAVE_SEEDS=N runs N seeds in each of the four set-ups, in place of two.
"""

import itertools
import os

import pytest

import pageweave
import simgpu
from harness import OURS, REAL_GPU, call
from paging import moved
from random_programs import ACTIONS, LIMIT, Program

SEEDS, STEPS = int(os.environ.get("PAGEWEAVE_SEEDS", "2")), 160
SET_UPS = list(itertools.product(("numerics", "launches"), ("on", "off")))


def run(seed, numerics, host_pages):
    done = Program(seed, numerics, host_pages).run(STEPS)
    assert pageweave._library.library().pageweave_validate() == 0
    assert bool(pageweave.stats()["devices"][0]["peak_host_page_bytes"]) == host_pages
    return done, moved(), REAL_GPU or simgpu.counter("launches_checked")


@pytest.mark.parametrize("index", range(SEEDS))
@pytest.mark.parametrize(
    ("way", "host_pages"),
    [pytest.param(*each, marks=[pytest.mark.card] * ("launches" in each)) for each in SET_UPS],
)
def test_a_random_program_equals_the_cpus(way, host_pages, index):
    seed = index * len(SET_UPS) + SET_UPS.index((way, host_pages))
    numerics = way == "numerics"
    (done, bytes_moved, launches), _ = call(
        run,
        seed,
        numerics,
        host_pages == "on",
        conf=f"{OURS},offload:all,device_limit:{LIMIT},poison:on",
        card=f"card:t4,data:real,host_pages:{host_pages},schedule:{('late', 'random')[index % 2]}",
        numerics=numerics,
        **({"PAGEWEAVE_CONF": f"host_pages:{host_pages}"} if REAL_GPU else {}),
    )
    print(f"seed {seed}: {bytes_moved} bytes moved, {launches} launches checked, {dict(done)}")
    assert min(bytes_moved) > 2 * LIMIT
    assert numerics or launches
    assert done["refused"] or done.keys() >= {*ACTIONS, "interrupts"}
