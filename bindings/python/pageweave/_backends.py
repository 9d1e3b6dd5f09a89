"""Reading a setting with the library's own parser, allocator/base/parse.h.

The parser is also built as a library by itself, since the setting says whether to load pageweave's
library, and which copy.
"""

import ctypes
import functools
import os
from collections.abc import Container, Iterator
from ctypes import byref, c_bool, c_size_t
from typing import NamedTuple


class Backends(NamedTuple):
    """Parts of a setting, each the last of its kind, or empty."""

    whole: str  # without the quotes around it
    ours: str
    path: str
    other: str
    mistake: str  # meant to name pageweave


class _Text(ctypes.Structure):
    """pw_text. What the parser returns points into its argument, which must be kept until then."""

    _fields_ = (("start", ctypes.c_char_p), ("length", c_size_t))

    def __str__(self) -> str:
        return os.fsdecode(self.start[: self.length])


@functools.cache
def _parser() -> ctypes.CDLL:
    parser = ctypes.CDLL(os.path.join(os.path.dirname(os.path.abspath(__file__)), "libsetting.so"))
    parser.pw_text_unwrap.restype, parser.pw_text_distance.restype = _Text, c_size_t
    for name in ("pw_next_entry", "pw_text_is_path", "pw_takes_a_path", "pw_parse_size"):
        getattr(parser, name).restype = c_bool
    return parser


def _text(string: str) -> _Text:
    return _Text(os.fsencode(string), len(os.fsencode(string)))


def entries(setting: str) -> Iterator[tuple[str, str]]:
    text, key, value = _text(setting), _Text(), _Text()
    rest = _parser().pw_text_unwrap(text)
    while _parser().pw_next_entry(byref(rest), byref(key), byref(value)):
        yield str(key), str(value)


def _resembles(typed: str, word: bytes) -> bool:
    return bool(_parser().pw_text_distance(_text(typed), word) <= 3)


@functools.cache
def read(setting: str) -> Backends:
    ours = path = other = mistake = ""
    for key, value in entries(setting):
        if key.lower() != "backend":
            if key.lower().endswith("pageweave"):
                mistake = key
            elif value.lower() == "pageweave" and _resembles(key, b"backend"):
                mistake = f"{key}:{value}"
        elif _parser().pw_text_is_path(_text(value)):
            ours = path = value
        elif value.lower() == "pageweave":
            ours = value
        elif _resembles(value, b"pageweave") or value.lower().startswith("page"):
            mistake = value
        else:
            other = value
    text = _text(setting)
    return Backends(str(_parser().pw_text_unwrap(text)), ours, path, other, mistake)


def without(setting: str, keys: Container[str]) -> str:
    """The setting's other entries, spelled in the usual way."""
    kept = []
    for key, value in entries(setting):
        is_path = _parser().pw_text_is_path(_text(value)) or _parser().pw_takes_a_path(_text(key))
        if is_path and any(separator in value for separator in " ,;"):
            value = f"'{value}'" if '"' in value else f'"{value}"'
        if key.lower().replace("-", "_") not in keys:
            kept.append(f"{key}:{value}" if value else key)
    return ",".join(kept)


def parse_size(text: str) -> int | None:
    size = c_size_t()
    return size.value if _parser().pw_parse_size(_text(text.strip()), byref(size)) else None
