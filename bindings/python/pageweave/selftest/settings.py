"""The environment of the checks' processes, and what they take from the user's own setting."""

import importlib.util
import os
import re
from pathlib import Path

from .. import _backends, _setting

# The options that the self-test can advise. They are the only ones that it takes from the user's
# setting, since any other could change what a check is meant to show.
NO_VMM, NO_STITCHING, NO_PINNING = "vmm:off", "stitch:off", "pinned_limit:0"
NO_OFFLOAD, NO_OVERFLOW, NO_HOST_PAGES = "offload:off", "overflow:0", "host_pages:off"
WORKAROUNDS = (NO_VMM, NO_STITCHING, NO_PINNING, NO_OFFLOAD, NO_OVERFLOW, NO_HOST_PAGES)
# The size of the GPU for the checks of addresses.
ADDRESS_LIMIT = 48 * 2**20

# These would replace an allocator, hide a race, or turn a compiler off.
_SPOILERS = re.compile(
    r".*ALLOC_CONF|_?PAGEWEAVE_.*|PYTORCH_NO_CUDA_MEMORY_CACHING|CUDA_LAUNCH_BLOCKING"
    r"|TORCH(INDUCTOR|DYNAMO|_COMPILE)_.*|TORCH_TRACE|TRITON_INTERPRET|PYTORCH_TUNABLEOP_.*"
    r"|CUDA_(DISABLE|FORCE)_(PTX_)?JIT|PYTHONWARNINGS|PYTHONINSPECT"
)
_CACHES = (
    "TMPDIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
)


def _is_off(value: str) -> bool:
    return value in ("off", "false", "no") or _backends.parse_size(value) == 0


def workarounds_of_user() -> list[str]:
    public = [os.environ.get(name, "") for name in reversed(_setting.VARIABLES)]
    setting = _setting.merge(os.environ.get("PAGEWEAVE_CONF", ""), *map(_setting.restored, public))
    values = dict(_backends.entries(setting.lower().replace("-", "_")))
    return [each for each in WORKAROUNDS if _is_off(values.get(each.partition(":")[0], ""))]


def with_backend(options: list[str]) -> str:
    return ",".join(["backend:pageweave", *options])


def _torch_lacks_bytecode() -> bool:
    found = importlib.util.find_spec("torch")
    return bool(found and found.cached and not os.path.exists(found.cached))


def environment(scratch: Path) -> dict[str, str]:
    """With no allocator chosen, and with the caches of PyTorch and Triton in the scratch folder."""
    variables = {name: value for name, value in os.environ.items() if not _SPOILERS.fullmatch(name)}
    # The processes start in another folder.
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH", "SIMGPU_DIR", "XDG_CACHE_HOME"):
        if variables.get(name):
            variables[name] = os.pathsep.join(map(os.path.abspath, variables[name].split(":")))
    for name in _CACHES:
        (scratch / name).mkdir()
        variables[name] = str(scratch / name)
    # Otherwise each of some twenty-five processes would compile PyTorch's Python anew.
    if variables.get("PYTHONDONTWRITEBYTECODE") and _torch_lacks_bytecode():
        del variables["PYTHONDONTWRITEBYTECODE"]
        variables["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return variables | {
        # cuBLAS is deterministic with this setting or with ":4096:8". PyTorch takes a workspace
        # for each thread from the allocator, and those of 32 MiB would fill the jobs' limits.
        "CUBLAS_WORKSPACE_CONFIG": ":16:8",
        "CUBLASLT_WORKSPACE_SIZE": "128",
        # Starting a pool of compilers takes longer than compiling two kernels.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
