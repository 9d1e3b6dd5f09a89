"""The installed packages. None is imported here, since a broken one is what is looked for."""

import json
import os
import subprocess
import sys
from importlib import metadata
from typing import Any

from .. import _setting

_PACKAGES = ("torch", "triton", "bitsandbytes", "unsloth", "transformers", "trl")
_ASK_TORCH = """
import json, torch
flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
print(json.dumps([torch.version.cuda, (flags or "").split()]))
"""


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def plain_environment() -> dict[str, str]:
    """For a child that imports PyTorch with pageweave off."""
    return {name: value for name, value in os.environ.items() if name not in _setting.VARIABLES}


def describe() -> dict[str, Any]:
    versions = {name: _version(name) for name in _PACKAGES}
    cuda, architectures, error = None, [], None
    if versions["torch"]:
        variables = plain_environment()
        command = [sys.executable, "-c", _ASK_TORCH]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode:
            error = (done.stderr.strip().splitlines() or ["it crashed"])[-1]
        else:
            cuda, architectures = json.loads(done.stdout.splitlines()[-1])
    return {
        "versions": versions,
        "torch_cuda": cuda,
        "torch_architectures": architectures,
        "torch_error": error,
    }
