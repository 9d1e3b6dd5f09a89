"""The ways in which a check can go wrong, and how each is put into words for the report.

The report must hold no user name, host name or path, and a message from other code may hold any
of them. So no such message is ever copied. A cause is made of the self-test's own sentences, of
numbers, of the driver's names, and of those phrases below that the message contains.
"""

import re
import traceback

OUT_OF_MEMORY, NOT_SUPPORTED = 2, 801

_RESULTS = {
    1: "invalid value",
    OUT_OF_MEMORY: "out of memory",
    3: "not initialized",
    34: "the driver is the CUDA Toolkit's stub",
    46: "the GPU is busy or unavailable",
    100: "no GPU was found",
    209: "no kernel for this GPU",
    214: "uncorrectable ECC error",
    221: "the PTX compiler was not found",
    223: "the PTX compiler is turned off",
    304: "a call to the operating system failed",
    700: "illegal memory access",
    702: "a kernel timed out",
    719: "a launch failed",
    NOT_SUPPORTED: "not supported",
    803: "the driver and its kernel module do not match",
    900: "not permitted during a capture",
    999: "unknown error",
}
_PHRASES = (
    # CUDA and its libraries.
    "out of memory",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "invalid argument",
    "unspecified launch failure",
    "launch timed out",
    "uncorrectable ECC error",
    "no kernel image is available",
    "operation not supported",
    "busy or unavailable",
    "unknown error",
    "driver on your system is too old",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUBLAS_STATUS_EXECUTION_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "CUBLAS_STATUS_NOT_SUPPORTED",
    # PyTorch, Triton and the system.
    "does not have a deterministic implementation",
    "Failed to find C compiler",
    "Python.h",
    "LLVM ERROR",
    "cannot open shared object file",
    "undefined symbol",
    "No space left on device",
    "Permission denied",
    # pageweave.
    "no C++ compiler was found",
    "the adapter does not compile",
    "its headers are missing",
    "nowhere to keep the adapter",
    "or newer is needed",
    "internal error",
    "cannot move",
)
# How pageweave's library words a driver's error.
_FAILED_CALL = re.compile(r"\bcu[A-Z]\w+ failed with (?:CUDA_ERROR_[A-Z_]+|error) \(\d+\)")
_PUBLIC_PACKAGES = ("builtins", "pageweave", "simgpu", "torch", "triton")


class WrongAnswerError(Exception):
    """Wrong data, or the lack of something that pageweave depends on.

    The message goes into the report, so it must not quote text from outside the self-test.
    """


class RefusedError(Exception):
    """The driver cleanly refuses a feature. The message goes into the report, as above."""


class DriverError(RuntimeError):
    def __init__(self, name: str, result: int) -> None:
        super().__init__(f"{name} gave {result}")
        self.result = result


def require(holds: object, otherwise: str) -> None:
    """Unlike an assertion, this stays under PYTHONOPTIMIZE."""
    if not holds:
        raise WrongAnswerError(otherwise)


def is_lack_of_memory(cause: str) -> bool:
    return "out of memory" in cause or "ALLOC_FAILED" in cause


def with_known_phrases(cause: str, foreign_text: str) -> str:
    found = _FAILED_CALL.findall(foreign_text)[:1]
    found += [phrase for phrase in _PHRASES if phrase in foreign_text]
    return f"{cause} ({'; '.join(found)})" if found else cause


def _is_public(module: object) -> bool:
    return str(module).partition(".")[0] in _PUBLIC_PACKAGES


def cause_of(error: BaseException) -> str:
    if isinstance(error, WrongAnswerError | RefusedError):
        return str(error)
    if isinstance(error, DriverError):
        return f"{error} ({_RESULTS[error.result]})" if error.result in _RESULTS else str(error)
    kind = next(each for each in type(error).__mro__ if _is_public(each.__module__))
    places = [
        f" in {frame.f_globals['__name__']}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _is_public(frame.f_globals.get("__name__"))
    ]
    return with_known_phrases(f"{kind.__name__}{places[-1] if places else ''}", str(error))
