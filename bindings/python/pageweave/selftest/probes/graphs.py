"""Calls for memory while a CUDA graph is being captured."""

from ctypes import byref, c_int, c_uint64, c_void_p

from ..problems import require
from . import driver
from .driver import MIB, call, code, create, get, mapped, new_stream, reserve

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
GIVING_BACK = {"cuMemUnmap", "cuMemRelease", "cuMemFreeHost"}


def memory_calls() -> dict[str, tuple[object, ...]]:
    """The arguments of each. Each can be made once, in any order."""
    page = driver.granularity()
    spare, empty, handle = create(page), reserve(page), create(page)
    fresh, old = reserve(page), mapped([create(page)], page)
    call("cuMemMap", fresh, page, 0, create(page), 0)
    event, out = get("cuEventCreate", 0), byref(c_uint64())
    return {
        "cuMemAddressReserve": (out, page, 0, 0, 0),
        "cuMemCreate": (out, page, driver.properties(), 0),
        "cuMemMap": (empty, page, 0, handle, 0),
        "cuMemSetAccess": (fresh, page, driver.READ_WRITE, 1),
        "cuMemUnmap": (old, page),
        "cuMemRelease": (spare,),
        "cuMemGetInfo_v2": (out, out),
        "cuEventQuery": (event,),
    }


def results_in_capture(
    calls: dict[str, tuple[object, ...]], mode: int, thread_mode: int
) -> dict[str, list[int]]:
    """Each call's result, and that of ending the capture. A relaxed thread has to allocate."""
    call("cuThreadExchangeStreamCaptureMode", byref(c_int(thread_mode)))
    answers = {}
    for name, arguments in calls.items():
        stream = new_stream()
        call("cuStreamBeginCapture_v2", stream, mode)
        results = [code(name, *arguments), code("cuStreamEndCapture", stream, byref(c_uint64()))]
        answers[name] = results
        if thread_mode == RELAXED and name not in GIVING_BACK:
            require(not any(results), f"{name} gave {results} in a relaxed thread's capture")
    return answers


def capture(with_mapping: bool) -> None:
    """pageweave allocates on one stream while a graph is being captured on another."""
    out = byref(c_void_p())
    needed: dict[str, tuple[object, ...]] = {
        "cuMemAlloc_v2": (out, MIB),
        "cuMemGetInfo_v2": (out, out),
        "cuEventQuery": (get("cuEventCreate", 0),),
    }
    if with_mapping and driver.attribute(driver.HAS_VIRTUAL_MEMORY) == 1:
        calls = memory_calls()
        needed |= {name: calls[name] for name in calls if name not in GIVING_BACK}
    results_in_capture(needed, GLOBAL, RELAXED)
