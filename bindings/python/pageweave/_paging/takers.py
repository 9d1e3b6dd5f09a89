"""What a line of Python does with the address that `data_ptr()` gives it.

The C++ part asks once for each place in the code. Most callers only test the address, which their
bytecode proves. What cannot be proved is looked up in the table of trusted libraries.
"""

import bisect
import dis
import enum
import functools
from types import CodeType, FrameType

from .._patches.table import LAUNCHERS
from .trust import KEEP_AS_KEY, PASS_ON

# Every block is aligned to this, so a test of no more bits has the same result anywhere.
_ALIGNMENT = 512
_METHODS = ("data_ptr", "const_data_ptr", "_data_ptr")
_CALLS = ("PRECALL", "CALL", "CALL_METHOD")
_LONGEST_EXPRESSION = 32
_LAUNCHING = {patch.package for patch in LAUNCHERS.patches}
_TRUSTED = _LAUNCHING | {name.partition(".")[0] for name in KEEP_AS_KEY}
_FILLERS = ("EXTENDED_ARG", "NOP")


class Use(enum.IntFlag):
    """With none of the first four, the address escapes. takers.cpp has the same numbers."""

    TESTS = 1
    """For zero or for alignment, which any address of the storage's would pass alike."""
    COMPARES = 2
    KEEPS_AS_KEY = 4
    PASSES_ON = 8
    LAUNCHES = 16


@functools.lru_cache(maxsize=4)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]


def _after_call(frame: FrameType) -> list[dis.Instruction]:
    """What follows the frame's present call, if that is one of `data_ptr` itself."""
    steps = _instructions(frame.f_code)
    first = last = bisect.bisect(steps, frame.f_lasti, key=lambda each: each.offset) - 1
    while steps[first].opname in _CALLS and not steps[first].arg:
        first -= 1
    last += steps[last].opname == "PRECALL"
    is_method = steps[first].opname in ("LOAD_METHOD", "LOAD_ATTR")
    is_one_call = sum(each.opname != "PRECALL" for each in steps[first + 1 : last + 1]) == 1
    if not is_method or not is_one_call or steps[first].argval not in _METHODS:
        return []
    return steps[last + 1 : last + 1 + _LONGEST_EXPRESSION]


def _tests_alignment(operand: dis.Instruction, step: dis.Instruction, frame: FrameType) -> bool:
    value = frame.f_globals.get(operand.argval) if operand.opname == "LOAD_GLOBAL" else None
    value = operand.argval if operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else value
    if type(value) is not int or not 0 < value <= _ALIGNMENT:
        return False
    if step.opname == "BINARY_MODULO" or (step.opname, step.argrepr) == ("BINARY_OP", "%"):
        return _ALIGNMENT % value == 0
    is_mask = step.opname == "BINARY_AND" or (step.opname, step.argrepr) == ("BINARY_OP", "&")
    return is_mask and value < _ALIGNMENT


def _tests_for_zero(first: dis.Instruction, second: dis.Instruction) -> bool:
    name = first.opname
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return first.argval == 0 and second.opname == "COMPARE_OP"
    is_branch = name.startswith("POP_JUMP_") and name.endswith(("_IF_FALSE", "_IF_TRUE"))
    return is_branch or name in ("TO_BOOL", "UNARY_NOT")


def _is_compared_at_once(steps: list[dis.Instruction]) -> bool:
    """Whether the value on top of the stack goes into a test of equality, and nowhere else."""
    # How many values lie above it.
    above = 0
    for step in steps:
        if step.opname == "COMPARE_OP":
            return above <= 1 and step.argval in ("==", "!=")
        if step.opname == "CONTAINS_OP":
            return above == 1
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            inputs = 1
        elif step.opname == "BINARY_SUBSCR" or (step.opname in _CALLS and not step.arg):
            inputs = 2
        elif step.opname.startswith("LOAD_") and step.opname != "LOAD_SUPER_ATTR":
            inputs = 0
        else:
            return False
        if inputs > above:
            return False
        above += dis.stack_effect(step.opcode, step.arg)
    return False


def _use_by_bytecode(frame: FrameType) -> Use:
    steps = _after_call(frame)
    if not steps:
        return Use(0)
    if steps[0].opname == "RETURN_VALUE":
        return Use.PASSES_ON
    if len(steps) > 1 and (
        _tests_alignment(steps[0], steps[1], frame) or _tests_for_zero(*steps[:2])
    ):
        return Use.TESTS
    return Use.COMPARES if _is_compared_at_once(steps) else Use(0)


def _names(frame: FrameType, module: str) -> set[str]:
    """A comprehension counts as the function around it."""
    while frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
        if not frame.f_back or frame.f_back.f_globals is not frame.f_globals:
            break
        frame = frame.f_back
    return {module, f"{module}:{frame.f_code.co_name}"}


def classify(frame: FrameType) -> int:
    module = frame.f_globals.get("__name__")
    # Triton and inductor generate their launchers so.
    if not isinstance(module, str):
        return Use.PASSES_ON
    package = module.partition(".")[0]
    names, use = _names(frame, module), _use_by_bytecode(frame)
    # Between any other function and its caller there may be C code that keeps the result.
    if use == Use.PASSES_ON and package not in _TRUSTED:
        return Use(0)
    if not use and not names.isdisjoint(PASS_ON):
        use = Use.PASSES_ON
    elif use in (Use(0), Use.COMPARES) and not names.isdisjoint(KEEP_AS_KEY):
        use = Use.KEEPS_AS_KEY
    return use | Use.LAUNCHES if package in _LAUNCHING else use
