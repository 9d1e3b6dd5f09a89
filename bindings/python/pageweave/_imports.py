"""Running code around the import of a module, without importing it."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    Action = Callable[[], object]

_before: "dict[str, list[Action]]" = {}
_after: "dict[str, list[Action]]" = {}


class _Finder:
    """Stays in place for good, since libraries look for modules that they do not import."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if (name not in _before and name not in _after) or name in self._searching:
            return None
        # Other finders of this kind search again from the top.
        self._searching.add(name)
        try:
            specs = (
                finder.find_spec(name, path, target)
                for finder in sys.meta_path
                if hasattr(finder, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            _surround(spec)
        return spec


def _surround(spec: "ModuleSpec") -> None:
    execute = spec.loader.exec_module  # type: ignore[union-attr]

    def exec_module(module: "ModuleType") -> None:
        # A loader may serve many modules.
        ours = module.__spec__ is spec
        # What is added from now on runs by way of _when_finished.
        afterwards = list(_after.get(spec.name, [])) if ours else []
        for action in _before.get(spec.name, []) if ours else []:
            action()
        execute(module)
        for action in afterwards:
            action()

    spec.loader.exec_module = exec_module  # type: ignore[union-attr, method-assign]


def _when_finished(spec: "ModuleSpec", action: "Action") -> None:
    """For a module whose import has begun. importlib clears this flag of its spec at the end."""
    kind = type(spec)

    def set_attribute(self: "ModuleSpec", name: str, value: object) -> None:
        kind.__setattr__(self, name, value)
        if name == "_initializing":
            object.__setattr__(self, "__class__", kind)
            # A module that has failed to import has been taken out.
            if self.name in sys.modules:
                action()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})


def before_import(name: str, action: "Action") -> None:
    _before.setdefault(name, []).append(action)


def after_import(name: str, action: "Action") -> None:
    """Runs the action at once if the module is already there, and has been imported in full."""
    _after.setdefault(name, []).append(action)
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec and getattr(spec, "_initializing", False):
        _when_finished(spec, action)
    elif name in sys.modules:
        action()


sys.meta_path.insert(0, _Finder())
