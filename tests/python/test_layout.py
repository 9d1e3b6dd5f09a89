"""What the C side promises about itself: its functions' types and its ABI."""

import ctypes
import re
import subprocess

import pytest

from harness import CHECKOUT, python
from pageweave import _library

pytestmark = pytest.mark.once

HEADER = (CHECKOUT / "include" / "pageweave.h").read_text()


def kind(declaration):
    if "*" in declaration or "pageweave_stream" in declaration:
        return {ctypes.c_void_p, ctypes.c_char_p}
    named = {"size_t": ctypes.c_size_t, "unsigned": ctypes.c_uint, "void": None}
    return {named.get(declaration.split()[0], ctypes.c_int)}


@pytest.mark.parametrize("name", _library.SIGNATURES)
def test_python_declares_each_function_as_the_header_does(name):
    result, parameters = re.search(
        rf"PAGEWEAVE_API ([\w *]+){name}\((.*?)\)", HEADER, re.S
    ).groups()
    declared = [result, *(parameters.split(",") if parameters != "void" else [])]
    for ours, theirs in zip(_library.SIGNATURES[name], declared, strict=True):
        assert ours in kind(theirs)


def test_python_has_the_headers_kinds():
    from pageweave._account import KINDS, name_of

    assert [name_of(kind).lower().replace(" ", "_") for kind in KINDS] == list(KINDS)


@pytest.mark.parametrize("version", ["", "int pageweave_abi_version(void) { return 1; }"])
def test_an_older_library_is_refused_by_name(version, tmp_path):
    assert f"#define PAGEWEAVE_ABI_VERSION {_library.ABI_VERSION}\n" in HEADER
    source, older = f"void pageweave_configure(void) {{}} {version}", tmp_path / "older.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", older], input=source.encode(), check=True)
    done = python("-c", "import torch", conf=f"backend:{older}", check=False)
    assert f"{older} is older than this package" in done.stderr
