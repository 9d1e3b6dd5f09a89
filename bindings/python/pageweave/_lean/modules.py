"""Tiles for modules that treat each token alone: MLPs, norms, adapted projections and experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.modules import module as torch_modules
from torch.nn.utils.parametrize import is_parametrized

from . import notices, proof, room, scope, tiles

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# A checkpointed step holds some tens of hidden states at once, and one more for each layer.
_HIDDEN_STATES_IN_A_STEP = 128
# No module's temporaries are thought to be larger than this many times its input.
_WIDEST = 256
UNPROVEN, WATCHED = "it is not shown to treat each token alone", "it has hooks"


def do_nothing(_module: torch.nn.Module, _inputs: Any) -> None:
    pass


def _hooks_of(module: torch.nn.Module) -> list[Any]:
    hooks = (each for name in _HOOKS for each in getattr(module, name).values())
    return [each for each in hooks if each is not do_nothing]


def is_watched(module: torch.nn.Module) -> bool:
    """Hooks would see tiles, and sharded weights would be gathered once for each."""
    return any(getattr(torch_modules, f"_global{name}") for name in _HOOKS) or any(
        _hooks_of(each) or hasattr(each, "_fsdp_wrapped_module") for each in module.modules()
    )


def has_foreign_hooks(module: torch.nn.Module) -> bool:
    """transformers' own only collect what a call has asked for."""
    homes = (getattr(each, "__module__", "") for each in _hooks_of(module))
    return any(not home.startswith("transformers.") for home in homes)


def _are_experts(module: Any) -> bool:
    """transformers' interface for them: tokens, and each one's experts and their weights."""
    base = module.get_base_layer() if hasattr(module, "get_base_layer") else module
    return hasattr(base, "has_gate") and hasattr(base, "_apply_gate")


class _Attributes:
    """Those of a module and its parts, as they are now."""

    def __init__(self, module: torch.nn.Module) -> None:
        tables = (table for each in module.modules() for table in (vars(each), each._buffers))
        self._copies = [(table, dict(table)) for table in tables]

    def values(self) -> list[Any]:
        return [value for _, copy in self._copies for value in copy.values()]

    def have_changed(self) -> bool:
        return any(
            table.keys() != copy.keys() or any(table[name] is not copy[name] for name in copy)
            for table, copy in self._copies
        )

    def restore(self) -> None:
        for table, copy in self._copies:
            for name in table.keys() - copy.keys():
                del table[name]
            table.update(copy)


def is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested


class Examined:
    """A module that has been shown to treat each token alone.

    Running it again is right only if it is still the same function. Fused optimizers, adapters and
    `.data` all change it without a trace, so that is tested: it must give the same bits for the
    same few tokens.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        call: Callable[..., Any],
        inputs: Sequence[torch.Tensor],
        axis: int,
    ) -> None:
        self._module, self._call, self._axis = module, call, axis
        self._tokens, self._inputs = inputs[0].shape[axis], len(inputs)
        before = _Attributes(module)
        # A replica's weights are plain attributes.
        weights = list(filter(torch.is_tensor, (*module.parameters(), *before.values())))
        self._conditions = tiles.Conditions(inputs[0].device, weights)
        # A few tokens may not reach every expert.
        self._weights = weights if _are_experts(module) else []
        others = [each.shape[:axis] + each.shape[axis + 1 :] for each in inputs]
        self._count = proof.sample_size([*others, *(each.shape for each in weights)])
        with torch.inference_mode(False), torch.no_grad():
            # The last, since padding comes first, and of one sequence.
            chosen = -1 - torch.arange(self._count, device=inputs[0].device)
            self._samples = [
                (each[-1:] if axis else each).index_select(axis, chosen % self._tokens)
                for each in inputs
            ]
        self.findings = self._examine() if _are_experts(module) else self._prove()
        if not self.findings:
            before.restore()

    def _examine(self, is_strict: bool = False) -> proof.Findings | None:
        with torch.inference_mode(False), self._conditions.restored(0):
            return proof.examine(self._call, self._samples, self._count, is_strict)

    def _prove(self) -> proof.Findings | None:
        # A first call may set a module up, as it does bitsandbytes'. Later ones must leave it be.
        if not self._examine(is_strict=True):
            return None
        attributes, axis = _Attributes(self._module), self._axis
        with torch.inference_mode(False), self._conditions.restored(0):
            findings = proof.prove(self._call, self._samples, [axis] * self._inputs, self._count)
        if not findings or attributes.have_changed():
            return None
        keeps_tokens = findings.output.shape[: axis + 1] == self._samples[0].shape[: axis + 1]
        return findings if keeps_tokens else None

    def plan(self, size: int) -> tiles.Plan:
        assert self.findings
        trained = [*self.findings.trained, *self._weights]
        plan = tiles.Plan(
            lambda _tile, *pieces: self._call(*pieces),
            [self._axis] * self._inputs,
            self._axis,
            self._tokens,
            size,
            self._conditions,
            self.findings.is_random,
            list({id(each): each for each in trained if each.requires_grad}.values()),
            self._require_unchanged,
        )
        if plan.is_random:
            self.findings = self._examine()
        return plan

    def _require_unchanged(self, advice: str) -> None:
        then = self.findings
        assert then
        if then.output.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        with self._conditions.dispatching_as_in_forward():
            now = self._examine()
            if now and _outline(now) == _outline(then):
                changed = torch.tensor(False, device=now.output.device)
                changed |= (now.output.nan_to_num() != then.output.nan_to_num()).any()
                if not changed:
                    return
        refuse(f"a {type(self._module).__name__}", advice)


def _outline(findings: proof.Findings) -> tuple[Any, ...]:
    return findings.output.shape, findings.output.device, *map(id, findings.trained)


def refuse(changed: str, advice: str) -> None:
    raise RuntimeError(
        f"pageweave.lean computes results again when they are needed, and {changed} has changed "
        f"since the forward pass; {advice} before the optimizer's step, and with the same "
        "adapters on"
    )


def in_tiles(
    module: torch.nn.Module, call: Callable[..., Any], inputs: Sequence[Any]
) -> torch.Tensor | None:
    """The module's result, or None if it should run whole."""
    hidden = inputs[0]
    if not is_plain(hidden) or hidden.dim() < 2 or not hidden.is_floating_point():
        return None
    if not room.is_exceeded(2 * _WIDEST * hidden.nbytes, hidden.device):
        return None
    is_one_kernel = not module._modules and type(module).__module__.startswith("torch.")
    if is_one_kernel or len(inputs) != (3 if _are_experts(module) else 1):
        return None
    tiled: torch.Tensor | None = _if_shown(module, call, inputs)
    return tiled


@torch.compiler.disable
def _if_shown(module: torch.nn.Module, call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    hidden = inputs[0]
    # A parametrization may be there for one call alone, as PEFT's are.
    if not all(map(is_plain, inputs)) or is_parametrized(module) or scope.holds_a_head(module):
        return None
    if len(inputs) > 1 and {(each.dim(), len(each)) for each in inputs} != {(2, len(hidden))}:
        return None
    is_tight = room.is_exceeded(_HIDDEN_STATES_IN_A_STEP * hidden.nbytes, hidden.device)
    part = f"tiles for {type(module).__name__}"
    if is_watched(module):
        if is_tight and any(map(has_foreign_hooks, module.modules())):
            notices.left_alone(part, WATCHED)
        return None

    axis = max(range(hidden.dim() - 1), key=hidden.size)
    examined = Examined(module, call, inputs, axis)
    if not (findings := examined.findings):
        if is_tight and not any(map(_are_experts, module.children())):
            notices.left_alone(part, UNPROVEN)
        return None
    tokens = hidden.shape[axis]
    each_token = findings.bytes_per_token * (len(hidden) if axis else 1)
    if len(inputs) > 1:
        # A loop over experts deals the tokens out, so their temporaries went uncounted.
        each_token = max(each_token, 16 * inputs[1][0].numel() * hidden[0].nbytes)
    size = room.rows_per_tile(each_token, hidden.device)
    is_large = is_tight or room.is_exceeded(2 * each_token * tokens, hidden.device)
    return tiles.run(examined.plan(size), *inputs) if is_large and size < tokens else None
