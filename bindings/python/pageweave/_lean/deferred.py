"""Tensors that are computed only where something reads them: logits, their gradients, and masks.

They are ordinary tensors of the graph, and are deferred below autograd, so that gradients take
the usual way through every consumer. Their storage is a matrix of rows that exists only on paper
until something writes to it or asks for its address. Then it is filled, and stays.
"""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from . import operators, room
from .operators import Operand
from .rows import Rows, numbered

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# What these save for backward is as large as the logits.
_SAVERS = {"cross_entropy", "log_softmax", "logsumexp", "nll_loss", "softmax", "tanh"}


class _Thread(threading.local):
    in_cross_entropy = False


_thread = _Thread()


class _Storage:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.filled: torch.Tensor | None = None
        # For whoever derives something from the rows, until they are filled.
        self.notes: dict[Any, Any] = {}

    def fill(self) -> torch.Tensor:
        if self.filled is None:
            with torch.inference_mode(False):
                self.filled = self.rows.compute().flatten()
        return self.filled


def _on_values(name: str, lasting: bool) -> Any:
    """For methods that go straight to a tensor's memory, past the dispatcher."""

    @torch.compiler.disable
    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        values = self._lasting_values() if lasting else self._values()
        return getattr(values, name)(*args, **kwargs)

    return method


def _save(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _restore(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    if saved[0]._version != saved[1]:
        raise RuntimeError("a tensor that backward needs has been modified by an inplace operation")
    return saved[0]


class Deferred(torch.Tensor):
    _paper: _Storage

    @staticmethod
    def __new__(cls, storage: _Storage, layout: torch.Tensor) -> Any:
        like = storage.rows.like
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            dtype=like.dtype,
            device=like.device,
        )
        self._paper = storage
        # From 2.4, C++ that asks for the address gets an error, and not a null pointer.
        if hasattr(torch._C, "_set_throw_on_mutable_data_ptr"):
            torch._C._set_throw_on_mutable_data_ptr(self)
        return self

    def __init__(self, storage: _Storage, layout: torch.Tensor) -> None:
        pass

    data_ptr = _on_values("data_ptr", lasting=True)
    untyped_storage = _on_values("untyped_storage", lasting=True)
    numpy = _on_values("numpy", lasting=True)
    __dlpack__ = _on_values("__dlpack__", lasting=True)
    __reduce_ex__ = _on_values("__reduce_ex__", lasting=False)
    __repr__ = _on_values("__repr__", lasting=False)
    __format__ = _on_values("__format__", lasting=False)
    tolist = _on_values("tolist", lasting=False)

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        raise RuntimeError("pageweave.lean's logits cannot be given other data; use copy_")

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._values().clone()

    def _as_view_of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def _lasting_values(self) -> torch.Tensor:
        return self._as_view_of(self._paper.fill())

    def _operand(self) -> Operand | None:
        """This view's rows, if its last dimension runs along one row of the storage."""
        rows = self._paper.rows
        if self._paper.filled is not None or not self.dim() or not self.numel():
            return None
        first, column = divmod(int(self.storage_offset()), rows.width)
        *steps, last = (
            step * (size > 1) for size, step in zip(self.shape, self.stride(), strict=True)
        )
        width = self.shape[-1]
        if any(step % rows.width for step in steps) or column + (width - 1) * last >= rows.width:
            return None
        if width != rows.width or not self.is_contiguous() or self.numel() != rows.count * width:
            steps = [step // rows.width for step in steps]
            numbers = numbered(0, rows.count).as_strided(self.shape[:-1], steps, first)
            rows = rows.chosen(numbers.flatten())
        if width != rows.width or (width > 1 and last != 1):
            columns = slice(column, column + (width - 1) * last + 1, last or 1)
            rows = rows.mapped(lambda each: each[:, columns].expand(-1, width))
        return Operand(rows, tuple(self.shape))

    def _values(self) -> torch.Tensor:
        """Of this view, for one use."""
        if self._paper.filled is not None:
            return self._lasting_values()
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        if operand := self._operand():
            return operand.rows.compute().view(self.shape)
        rows = self._paper.rows
        first, column = divmod(int(self.storage_offset()), rows.width)
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        spanned = rows.chosen(numbered(first, first + (column + reach) // rows.width + 1))
        return spanned.compute().as_strided(self.shape, self.stride(), column)

    def _view(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        size = self._paper.rows.count * self._paper.rows.width
        layout = self._as_view_of(torch.empty(size, dtype=self.dtype, device="meta"))
        layouts = operator(layout, *args, **kwargs)
        if all(map(self._means_the_same, layouts if isinstance(layouts, list) else [layouts])):
            with torch.inference_mode(self.is_inference()):
                return tree_map(lambda each: Deferred(self._paper, each), layouts)
        return operator(self._lasting_values(), *args, **kwargs)

    def _means_the_same(self, layout: torch.Tensor) -> bool:
        return layout.dtype == self.dtype and not layout.is_neg() and not layout.is_conj()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not all(issubclass(cls, each) for each in types):
            return NotImplemented
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())
            if name == "cross_entropy":
                stack.callback(setattr, _thread, "in_cross_entropy", _thread.in_cross_entropy)
                _thread.in_cross_entropy = True
            if name in _SAVERS and torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
                # Hooks such as save_on_cpu's would compute what is saved, to move it.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_save, _restore))
            return function(*args, **(kwargs or {}))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _dispatch(operator, args, kwargs or {})


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # In inference mode an operator such as `to` or `cross_entropy_loss` arrives whole.
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE.name):
        return operator._op_dk(_COMPOSITE, *args, **kwargs)
    is_view = operator.is_view or operator is aten._unsafe_view.default
    if is_view and isinstance(args[0], Deferred) and args[0]._paper.filled is None:
        return args[0]._view(operator, args[1:], kwargs)

    names = (each.name for each in operator._schema.arguments)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    operands = {
        name: each._operand() for name, each in arguments.items() if isinstance(each, Deferred)
    }
    if operands and all(operands.values()):
        sources = [source for each in operands.values() if each for source in each.rows.sources]
        may_defer = (
            all(each.is_open for each in sources) or _thread.in_cross_entropy or room.in_backward()
        )
        result = operators.apply(operator, arguments | operands, may_defer)
        if result is not None:
            return defer(*result) if isinstance(result, Operand) else result
    return _run_on_values(operator, args, kwargs)


def _run_on_values(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    aliased: list[tuple[Deferred, torch.Tensor]] = []

    def lasting(tensor: Deferred) -> torch.Tensor:
        aliased.append((tensor, tensor._lasting_values()))
        return aliased[-1][1]

    def prepare(parameter: Any, value: Any) -> Any:
        # The as_strided family sees past a view, into its storage.
        lasts = parameter.alias_info or "as_strided" in operator.name()
        return tree_map_only(Deferred, lasting if lasts else Deferred._values, value)

    named = {parameter.name: parameter for parameter in operator._schema.arguments}
    result = operator(
        *map(prepare, named.values(), args),
        **{name: prepare(named[name], value) for name, value in kwargs.items()},
    )
    for tensor, values in aliased:
        if values.numel() and not values.is_set_to(tensor._lasting_values()):
            raise RuntimeError("pageweave.lean's logits cannot be reshaped in place; use a view")
    return next((tensor for tensor, values in aliased if values is result), result)


def _may_take_data(tensor: torch.Tensor, source: torch.Tensor) -> Any:
    """`tensor.data = source` asks this, and tells no subclass. It would take a null pointer."""
    if isinstance(source, Deferred):
        raise RuntimeError("pageweave.lean's logits cannot be another tensor's data; use copy_")
    return aten._has_compatible_shallow_copy_type.default._op_dk(_COMPOSITE, tensor, source)


@functools.cache
def guard_assignments() -> torch.library.Library:
    """Only subclasses and modes have this key, and it comes before the composite kernel."""
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_has_compatible_shallow_copy_type", _may_take_data, "PythonTLSSnapshot")
    return kernels


def defer(rows: Rows, shape: Sequence[int]) -> torch.Tensor:
    return Deferred(_Storage(rows), torch.empty(tuple(shape), device="meta"))


@torch.compiler.disable
def computed(tensor: torch.Tensor) -> torch.Tensor:
    """Plain values, unless a gradient has to flow through them."""
    if not isinstance(tensor, Deferred) or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return tensor._values()


def frozen(tensor: Deferred) -> torch.Tensor:
    """The same rows, out of reach of later writes. If they have been filled, their values."""
    if tensor._paper.filled is not None:
        return tensor._lasting_values()
    storage = _Storage(tensor._paper.rows)
    storage.notes = tensor._paper.notes
    return Deferred(storage, tensor)


def notes_on(tensor: Deferred) -> dict[Any, Any]:
    """A place for what has been learned of this view's values, for as long as they stand."""
    view = (tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor._paper.notes.setdefault(view, {}) if tensor._paper.filled is None else {}
