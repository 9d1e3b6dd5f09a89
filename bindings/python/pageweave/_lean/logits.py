"""Logits that are computed only if something reads them.

They are an ordinary output of the graph, and are deferred below autograd, so that gradients take
the usual way through every consumer. Their storage is a matrix of rows that exists only on paper
until something writes to it or asks for its address. Then it is filled, and stays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from .head import HeadPass

aten = torch.ops.aten


class _Storage:
    def __init__(self, head: HeadPass, rows: torch.Tensor, width: int, formats: list[Any]) -> None:
        """`formats` has a device and a dtype for the head's output, and for each copy since."""
        self.head, self.rows, self.width, self.formats = head, rows, width, formats
        self.filled: torch.Tensor | None = None

    def compute(self, rows: torch.Tensor, reduce: Callable[..., Any] | None = None) -> torch.Tensor:
        """These rows of the storage, or what `reduce` makes of each."""
        device, dtype = self.formats[-1]
        reduce = reduce or (lambda logits: logits)
        with self.head.dispatching_as_in_forward():
            like = reduce(torch.empty(0, self.width, device=device, dtype=dtype))
            result: torch.Tensor = like.new_empty(len(rows), *like.shape[1:])
            for positions, logits in self.head.pieces(self.rows[rows]):
                for each in self.formats:
                    logits = logits.to(*each)
                result[positions] = reduce(logits)
        return result

    def fill(self) -> torch.Tensor:
        if self.filled is None:
            with torch.inference_mode(False):
                self.filled = self.compute(torch.arange(len(self.rows), device="cpu")).flatten()
        return self.filled


def _on_values(name: str, lasting: bool) -> Any:
    """For methods that go straight to a tensor's memory, past the dispatcher."""

    @torch.compiler.disable
    def method(self: "DeferredLogits", *args: Any, **kwargs: Any) -> Any:
        values = self._lasting_values() if lasting else self._values()
        return getattr(values, name)(*args, **kwargs)

    return method


class DeferredLogits(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _paper: _Storage

    @staticmethod
    def __new__(cls, storage: _Storage, layout: torch.Tensor) -> Any:
        device, dtype = storage.formats[-1]
        self = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=dtype, device=device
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

    def _rows(self) -> torch.Tensor | None:
        """Each row's number in the storage, if the last dimension runs along one row."""
        if not self.dim() or not self.numel():
            return None
        width = self._paper.width
        first, column = divmod(int(self.storage_offset()), width)
        *steps, last = (
            step * (size > 1) for size, step in zip(self.shape, self.stride(), strict=True)
        )
        if any(step % width for step in steps) or column + (self.shape[-1] - 1) * last >= width:
            return None
        numbers = torch.arange(len(self._paper.rows), device="cpu")
        return numbers.as_strided(self.shape[:-1], [step // width for step in steps], first)

    def _whole_rows(self) -> torch.Tensor | None:
        is_whole = self.dim() and self.shape[-1] == self._paper.width and self.stride(-1) == 1
        return self._rows() if is_whole else None

    def _values(self) -> torch.Tensor:
        """Of this view, for one use."""
        storage = self._paper
        if storage.filled is not None:
            return self._lasting_values()
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        first, column = divmod(int(self.storage_offset()), storage.width)
        rows = self._rows()
        if rows is None:
            reach = sum(
                (size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True)
            )
            rows = first + torch.arange((column + reach) // storage.width + 1, device="cpu")
            return storage.compute(rows).as_strided(self.shape, self.stride(), column)
        columns = column + self.stride(-1) * torch.arange(self.shape[-1], device=self.device)
        pick = None if self._whole_rows() is not None else lambda logits: logits[:, columns]
        return storage.compute(rows.flatten(), pick).view(self.shape)

    def _layout(self) -> torch.Tensor:
        size = len(self._paper.rows) * self._paper.width
        return self._as_view_of(torch.empty(size, dtype=self.dtype, device="meta"))

    def _defer(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """NotImplemented where the values are needed. Each case here only saves memory."""
        storage = self._paper
        if operator.is_view or operator is aten._unsafe_view.default:
            layouts = operator(self._layout(), *args, **kwargs)
            if all(map(self._means_the_same, layouts if isinstance(layouts, list) else [layouts])):
                with torch.inference_mode(self.is_inference()):
                    return tree_map(lambda each: DeferredLogits(storage, each), layouts)
            return operator(self._lasting_values(), *args, **kwargs)

        rows = self._whole_rows()
        if rows is None:
            return NotImplemented
        if operator is aten.argmax.default and args and args[0] in (-1, self.dim() - 1):
            best = storage.compute(rows.flatten(), lambda logits: logits.argmax(-1))
            return best.view(operator(self._layout(), *args, **kwargs).shape)
        if operator in (aten.clone.default, aten._to_copy.default):
            # The operator itself says what a copy would be, when given no elements.
            like = operator(
                torch.empty([0] * self.dim(), dtype=self.dtype, device=self.device), **kwargs
            )
            layout = operator(self._layout(), memory_format=kwargs.get("memory_format"))
            if (
                layout.is_contiguous()
                and like.device.type == self.device.type
                and like.is_floating_point()
            ):
                formats = [*storage.formats, (like.device, like.dtype)]
                copy = _Storage(storage.head, storage.rows[rows.flatten()], storage.width, formats)
                return DeferredLogits(copy, layout)
        return NotImplemented

    def _means_the_same(self, layout: torch.Tensor) -> bool:
        return layout.dtype == self.dtype and not layout.is_neg() and not layout.is_conj()

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode an operator such as `to` arrives whole, and claims to be a view.
        if operator.is_view and torch._C._dispatch_has_kernel_for_dispatch_key(
            operator.name(), "CompositeImplicitAutograd"
        ):
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if args and isinstance(args[0], cls) and args[0]._paper.filled is None:
            deferred = args[0]._defer(operator, args[1:], kwargs)
            if deferred is not NotImplemented:
                return deferred
        return _run_on_values(operator, args, kwargs)


def _run_on_values(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    aliased: list[tuple[DeferredLogits, torch.Tensor]] = []

    def lasting(logits: DeferredLogits) -> torch.Tensor:
        aliased.append((logits, logits._lasting_values()))
        return aliased[-1][1]

    def prepare(parameter: Any, value: Any) -> Any:
        # The as_strided family sees past a view, into its storage.
        lasts = parameter.alias_info or "as_strided" in operator.name()
        return tree_map_only(DeferredLogits, lasting if lasts else DeferredLogits._values, value)

    named = {parameter.name: parameter for parameter in operator._schema.arguments}
    result = operator(
        *map(prepare, named.values(), args),
        **{name: prepare(named[name], value) for name, value in kwargs.items()},
    )
    for logits, values in aliased:
        if values.numel() and not values.is_set_to(logits._lasting_values()):
            raise RuntimeError("pageweave.lean's logits cannot be reshaped in place; use a view")
    return next((logits for logits, values in aliased if values is result), result)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: HeadPass, shape: Sequence[int], *stand_ins: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.sizes = [len(each) for each in stand_ins]
        like, rows = stand_ins[0], torch.arange(sum(ctx.sizes), device="cpu")
        storage = _Storage(head, rows, like.shape[-1], [(like.device, like.dtype)])
        return DeferredLogits(storage, torch.empty(*shape, like.shape[-1], device="meta"))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return (None,) * (2 + len(ctx.sizes))
        return None, None, *gradient.flatten(0, -2).split(ctx.sizes)


def defer(head: HeadPass, shape: Sequence[int], stand_ins: Sequence[torch.Tensor]) -> torch.Tensor:
    """The logits of hidden states whose leading dimensions are `shape`."""
    logits: torch.Tensor = _Join.apply(head, shape, *stand_ins)
    return logits
