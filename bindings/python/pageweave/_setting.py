"""Finding the user's setting in the environment, and keeping it from PyTorch.

PyTorch rejects a backend or key that it does not know, so ours move to a private variable.
Child processes follow that one for as long as the public variable begins as we left it.
"""

import os

# In the order in which PyTorch prefers them.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_INHERITED = "_PAGEWEAVE_SETTING"
_LEFT_BEHIND = "_PAGEWEAVE_LEFT_BEHIND"


def backend_in(setting: str) -> str:
    """Ours if the setting names it, however badly; else any other; else an empty string."""
    # Most settings name none, and need no parser loaded.
    if "backend" not in setting.lower() and "pageweave" not in setting.lower():
        return ""
    from . import _backends

    found = _backends.read(setting)
    return "pageweave" if found.ours or found.mistake else found.other


def is_ours(setting: str) -> bool:
    return backend_in(setting) == "pageweave"


def merge(*settings: str) -> str:
    """As one, in which the last wins."""
    from . import _backends

    parts = dict.fromkeys(_backends.read(each).whole for each in reversed(settings))
    return ",".join(filter(None, reversed(parts)))


def restored(setting: str) -> str:
    """With our part back in, if it is what we left behind, or that with more appended."""
    left = os.environ.get(_LEFT_BEHIND)
    if left is None or not f"{setting},".startswith(f"{left},"):
        return setting
    return os.environ.get(_INHERITED, "") + setting[len(left) :]


def is_as_left(setting: str) -> bool:
    return setting == os.environ.get(_LEFT_BEHIND)


def _public() -> list[str]:
    settings = [os.environ[name] for name in VARIABLES if name in os.environ]
    inherits = settings and restored(settings[0]) != settings[0]
    return list(map(restored, settings)) if inherits else settings


# Scripts overwrite the variable before they import torch, as Unsloth does, without meaning to
# turn us off.
_remembered = _public()


def _deciding() -> list[str]:
    settings = _public()
    return settings + _remembered if settings and not any(map(backend_in, settings)) else settings


def current() -> str:
    """Both variables as one setting, or an empty string if they do not ask for pageweave."""
    settings = _deciding()
    return merge(*reversed(settings)) if is_ours(next(filter(backend_in, settings), "")) else ""


def reason_for_staying_off() -> str:
    """For when there is no current setting, although the user has named us somewhere."""
    if any(map(is_ours, _deciding())):
        return f"{VARIABLES[0]} names another backend, and comes before {VARIABLES[1]}"
    if is_ours(os.environ.get("PAGEWEAVE_CONF", "")):
        return f"the backend belongs in {VARIABLES[0]}, not in PAGEWEAVE_CONF"
    return ""


def remember(setting: str, left_behind: str) -> None:
    _remembered[:] = [setting]
    os.environ[_INHERITED] = setting
    os.environ[_LEFT_BEHIND] = left_behind


def amend(addition: str, left_behind: str) -> None:
    """For children. It takes the place of the last addition, since scripts toggle keys in loops."""
    os.environ[_INHERITED] = merge(*_remembered, addition)
    os.environ[_LEFT_BEHIND] = left_behind
