"""The simulator checks the pointers that bitsandbytes gives to its own kernels."""

import pytest
import torch

import launches
from harness import NATIVE, OURS, call

SETTINGS = {"card": "card:t4", "fresh": True}


def dequantize():
    from bitsandbytes import functional

    _, state = functional.quantize_4bit(launches.matrix(), quant_type="nf4")
    packed = launches.SIDE**2 // 2
    return lambda operand: functional.dequantize_4bit(
        operand.view(torch.uint8).view(-1, 1)[:packed], state
    )


@pytest.mark.parametrize(
    "fault", [launches.unmapped, launches.freed, launches.filled_on_another_stream]
)
def test_a_planted_fault_is_caught_with_the_kernels_name(fault):
    hazard = launches.hazard_of(dequantize, fault, **SETTINGS)
    assert launches.FAULTS[fault] in hazard
    assert "kDequantizeBlockwise" in hazard


@pytest.mark.parametrize("conf", [OURS, NATIVE])
def test_a_correct_program_passes(conf):
    call(launches.run_correctly, dequantize, conf=conf, **SETTINGS)
