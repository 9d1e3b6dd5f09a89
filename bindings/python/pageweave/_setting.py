"""Finding the user's setting in the environment, and keeping it from PyTorch.

PyTorch rejects a backend or key that it does not know, so ours move to a private variable.
Child processes follow that one for as long as the public variable is as we left it.
"""

import os

# In the order in which PyTorch reads them.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_INHERITED = "_PAGEWEAVE_SETTING"
_LEFT_BEHIND = "_PAGEWEAVE_LEFT_BEHIND"
_QUOTES = ("'", '"')


def unwrap(text: str) -> str:
    text = text.strip()
    if text[:1] in _QUOTES and text.find(text[0], 1) == len(text) - 1:
        return text[1:-1].strip()
    return text


def backend_in(setting: str) -> str:
    """The last backend named. The library, which this picks, reads the rest."""
    backend, rest = "", unwrap(setting)
    while rest:
        entry, _, after = rest.partition(",")
        entry = unwrap(entry)
        value = entry[len("backend") :].lstrip()
        if entry.lower().startswith("backend") and value[:1] in (":", "="):
            value = value[1:].strip()
            if value[:1] in _QUOTES and value[0] not in value[1:]:
                tail, quote, after = after.partition(value[0])
                value = f"{value},{tail}{quote}"
            backend = unwrap(value)
        rest = after
    return backend


def is_path(backend: str) -> bool:
    return "/" in backend or backend.endswith(".so") or ".so." in backend


def is_ours(setting: str) -> bool:
    backend = backend_in(setting)
    return backend.lower() == "pageweave" or is_path(backend)


def _public() -> list[str]:
    return [os.environ[name] for name in VARIABLES if name in os.environ]


def _at_start() -> str:
    public = _public()
    if public and public[0] == os.environ.get(_LEFT_BEHIND):
        public.append(os.environ.get(_INHERITED, ""))
    return next(filter(is_ours, public), "")


# Scripts overwrite the variable before they import torch, as Unsloth does, without meaning to
# turn us off.
_remembered = _at_start()


def current() -> str:
    """The setting in force, or an empty string if it does not ask for pageweave."""
    public = _public()
    named = next(filter(backend_in, public), None)
    if named is not None:
        return named if is_ours(named) else ""
    return _remembered if public else ""


def remember(setting: str, left_behind: str) -> None:
    global _remembered
    _remembered = os.environ[_INHERITED] = setting
    os.environ[_LEFT_BEHIND] = left_behind
