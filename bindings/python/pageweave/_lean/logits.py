"""Logits that are computed only if something reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_DESCRIPTIONS = {"__get__", "__len__", "size", "dim", "numel", "element_size", "is_floating_point"}
_TENSOR_PROPERTIES = {"data", "T", "mT", "H", "mH", "real"}


def rows_per_chunk(vocabulary: int) -> int:
    """A chunk of fp32 logits is 256 MiB."""
    return max(1, 2**26 // vocabulary)


class DeferredLogits(torch.Tensor):
    """Trainers slice the logits, and take their argmax or go through them in pieces, for metrics.
    Those steps are applied to the hidden states instead. Any other computes the logits in full."""

    @staticmethod
    def __new__(cls, hidden: torch.Tensor, head: Any, owner: Any, like: torch.Tensor) -> Any:
        shape = (*hidden.shape[:-1], like.shape[-1])
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def __init__(
        self,
        hidden: torch.Tensor,
        head: Callable[[torch.Tensor], torch.Tensor],
        owner: torch.nn.Module,
        like: torch.Tensor,
    ) -> None:
        self._hidden, self._head, self._owner = hidden, head, owner
        self._tracked = torch.is_grad_enabled()
        self._versions = [weight._version for weight in owner.parameters()]
        self._autocast = torch.autocast(hidden.device.type, like.dtype, like.dtype != torch.float32)

    def _derive(self, hidden: torch.Tensor, dtype: torch.dtype | None = None) -> "DeferredLogits":
        like = torch.empty(0, self.shape[-1], dtype=dtype or self.dtype, device=self.device)
        derived = DeferredLogits.__new__(DeferredLogits, hidden, None, None, like)
        vars(derived).update(vars(self), _hidden=hidden)
        return derived  # type: ignore[no-any-return]

    def _compute(self) -> torch.Tensor:
        if self._versions != [weight._version for weight in self._owner.parameters()]:
            raise RuntimeError(
                "pageweave.lean computes logits when they are read, and the head has been trained "
                "since; read them before the optimizer's step"
            )
        with self._autocast, torch.set_grad_enabled(self._tracked and torch.is_grad_enabled()):
            return self._head(self._hidden).to(self.device, self.dtype)

    def _keeps_rows_whole(self, index: Any) -> bool:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is Ellipsis or isinstance(part, int | slice) for part in parts):
            return False
        reaches_last = Ellipsis in parts or len(parts) == self.dim()
        return not reaches_last or parts[-1] is Ellipsis or parts[-1] == slice(None)

    def _defer(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns None for a step that needs the logits."""
        hidden = self._hidden
        first = args[0] if args else kwargs.get("dim")
        if name in ("contiguous", "float") and not args and not kwargs:
            return self._derive(hidden, torch.float32 if name == "float" else None)
        if name == "detach":
            detached = self._derive(hidden.detach())
            detached._tracked = False
            return detached
        if name == "__getitem__" and self._keeps_rows_whole(first):
            return self._derive(hidden[first])
        if name in ("reshape", "view") and tuple(args) == (-1, self.shape[-1]):
            return self._derive(hidden.reshape(-1, hidden.shape[-1]))
        if name == "split" and self.dim() > 1 and len(args) == 1 and not kwargs.get("dim"):
            return tuple(map(self._derive, hidden.split(first)))
        if name == "argmax" and first == -1 and len(args) + len(kwargs) == 1 and hidden.numel():
            rows = hidden.detach().reshape(-1, hidden.shape[-1])
            chunks = map(self._derive, rows.split(rows_per_chunk(self.shape[-1])))
            return torch.cat([each._compute().argmax(-1) for each in chunks]).view(self.shape[:-1])
        return None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        getter_of = getattr(getattr(function, "__self__", None), "__name__", None)
        if name in _DESCRIPTIONS and getter_of not in _TENSOR_PROPERTIES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(args[0], cls):
            deferred = args[0]._defer(name, args[1:], kwargs)
            if deferred is not None:
                return deferred
            if name == "__setitem__" or name.startswith("__i") or name.rstrip("_") + "_" == name:
                raise RuntimeError("pageweave.lean's logits cannot be changed in place; clone them")
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._compute, (args, kwargs or {}))
        return function(*args, **kwargs)
