"""In every language, a part uses only itself and those before it, and no files form a cycle."""

import ast
import graphlib
import re

import pytest

from harness import CHECKOUT

pytestmark = pytest.mark.once

C_LAYERS = [
    "allocator/base",
    "allocator",
    "offload/host",
    "offload/copy",
    "offload/residency",
    "bindings/c",
]
# The headers at the top are all that the adapter's two units share, besides compat/.
CPP_LAYERS = ["cuda", ".", "compat", "allocator", "residency", "bench"]
PYTHON_LAYERS = [
    "_imports _backends _setting _library _adapter _pages _file_systems",
    "_patches",
    "_offload _paging _lean _account _plug_in",
    "_activation _trainer unsloth",
    "_hook __init__",
    "doctor simulate",
    "selftest",
    "__main__",
]


def check(uses, level_of):
    """`uses` has the files that each file uses."""
    upward = [
        (user, used) for user in uses for used in uses[user] if level_of(used) > level_of(user)
    ]
    assert upward == []
    graphlib.TopologicalSorter({user: uses[user] - {user} for user in uses}).prepare()


def includes(root, folders):
    """A source file and its header count as one."""
    uses = {}
    for file in (file for folder in folders for file in (root / folder).glob("*.[ch]*")):
        names = re.findall(r'#include "(.*)\.h"', file.read_text())
        own = str(file.relative_to(root).with_suffix(""))
        uses.setdefault(own, set()).update(set(names) - {"pageweave"})
    return uses


def folder_of(name):
    return name.rpartition("/")[0] or "."


def test_the_c():
    uses = includes(CHECKOUT, C_LAYERS)
    assert len(uses) > 50
    check(uses, lambda name: C_LAYERS.index(folder_of(name)))


def test_the_cpp_which_sees_only_the_public_header():
    root = CHECKOUT / "bindings" / "torch"
    assert {each.name for each in root.iterdir() if each.is_dir()} | {"."} == set(CPP_LAYERS)
    uses = includes(root, CPP_LAYERS)
    assert len(uses) > 30
    assert set().union(*uses.values()) <= set(uses)
    check(uses, lambda name: CPP_LAYERS.index(folder_of(name)))
    # Saved tensors are offloaded on any allocator, so that unit must not need the other.
    in_residency = (uses[name] for name in uses if folder_of(name) == "residency")
    assert "allocator" not in map(folder_of, set().union(*in_residency))


def named_by(node, package):
    """The modules that an import may name, the most exact first. A string counts too, since it may
    be a key of sys.modules."""
    if isinstance(node, ast.Import):
        return [[each.name] for each in node.names]
    if isinstance(node, ast.ImportFrom):
        base = package[: len(package) + 1 - node.level] if node.level else []
        home = ".".join(filter(None, [*base, node.module]))
        return [[f"{home}.{each.name}", home] for each in node.names]
    is_text = isinstance(node, ast.Constant) and str(node.value).startswith("pageweave.")
    return [[node.value]] if is_text else []


def imports(root):
    """Wherever they stand: also in functions, and for type checking alone."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (root / "pageweave").rglob("*.py")
    }
    uses = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            for choices in named_by(node, file.relative_to(root).parts[:-1]):
                uses[name].update([each for each in choices if each in files][:1])
    return uses


def python_level(module):
    part = [*module.split("."), "__init__"][1]
    [level] = [at for at, parts in enumerate(PYTHON_LAYERS) if part in parts.split()]
    return level


def test_the_python():
    uses = imports(CHECKOUT / "bindings" / "python")
    assert len(uses) > 100
    check(uses, python_level)
    # Each feature works without the others.
    features = PYTHON_LAYERS[2].split()
    for user, modules in uses.items():
        parts = {[*each.split("."), ""][1] for each in (user, *modules)}
        assert python_level(user) != 2 or len(parts.intersection(features)) == 1, user


@pytest.mark.parametrize(
    ("sources", "error"),
    [
        ({"_library": "def f():\n from . import _activation", "_activation": ""}, AssertionError),
        (
            {"_library": "from ._adapter import a", "_adapter": "import pageweave._library"},
            graphlib.CycleError,
        ),
        ({"_library": "sys.modules['pageweave._hook']", "_hook": ""}, AssertionError),
    ],
)
def test_a_planted_import_is_found(sources, error, tmp_path):
    (tmp_path / "pageweave").mkdir()
    for name, text in sources.items():
        (tmp_path / "pageweave" / f"{name}.py").write_text(text)
    with pytest.raises(error):
        check(imports(tmp_path), python_level)
