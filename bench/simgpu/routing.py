"""Seeded choices for the routers of a mixture of experts, whose scores are never computed.

A router is a module that takes the largest few of a short last dimension. Each token scores each
expert by its popularity plus Gumbel noise, so the best few are a sample without replacement.
"""

import collections
import re
import sys
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from .control import ROUTINGS

aten = torch.ops.aten
CHOOSERS = (aten.topk.default, aten.max.dim, aten.argmax.default)
# A longer dimension is a vocabulary or a sequence.
_MOST_EXPERTS = 1024
# Many modules take a maximum, so one that does is a router only if its class says so.
_ROUTER_CLASS = re.compile("rout(er|ing)|gate$|gating|moe(block|layer)?$", re.IGNORECASE)
# How many forward passes may wait for their backward.
_REMEMBERED = 256


class _Pass(NamedTuple):
    """All that is needed to score a forward pass's tokens again."""

    seed: int
    tokens: int
    inherited: torch.Tensor  # the noise of the token before
    position: int  # autograd's sequence number
    has_graph: bool


@dataclass
class _Router:
    number: int
    popularity: torch.Tensor  # logarithms
    noise: torch.Tensor  # of the latest token
    lines: list[str] = field(default_factory=list)
    passes: collections.deque[_Pass] = field(
        default_factory=lambda: collections.deque(maxlen=_REMEMBERED)
    )


def _running_module() -> torch.nn.Module | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame.f_locals.get("self") if frame else None


def _uniform(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def _gumbel(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return -(-_uniform(generator, *shape).log()).log()


def _recomputed(router: _Router, tokens: int) -> _Pass | None:
    """The forward pass that a checkpoint is repeating, if one is.

    Autograd numbers its nodes as they are made. A reentrant checkpoint is one node, made just
    before a pass with no graph. The other kind is recomputed for one of the pass's last nodes.
    """
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    now = node._sequence_nr()
    alike = [each for each in router.passes if each.tokens == tokens]
    found = [each for each in alike if each.has_graph and each.position <= now + 1][-1:]
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        found += [each for each in alike if not each.has_graph and each.position > now][:1]
    return min(found or alike, key=lambda each: abs(each.position - now), default=None)


class Routing:
    """`log`, if given, gets each router's number and its choices, with a row for each token."""

    def __init__(
        self,
        kind: str = "uniform",
        seed: int = 0,
        log: list[tuple[int, torch.Tensor]] | None = None,
    ) -> None:
        if kind not in ROUTINGS:
            raise ValueError(f"the routing {kind!r} is none of {', '.join(ROUTINGS)}")
        self.kind, self.routers, self._log = kind, 0, log
        self._exponent, self._reuse = ROUTINGS[kind]
        self._generator = torch.Generator().manual_seed(seed)
        self._of_module: weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, _Router]] = (
            weakref.WeakKeyDictionary()
        )

    def indices(self, operator: Any, args: Any, line: str) -> torch.Tensor | None:
        """What one of CHOOSERS returns, as a row for each token, or None if it is no router's."""
        scores, is_topk = args[0], operator is aten.topk.default
        dimension = (args[2] if len(args) > 2 else -1) if is_topk else (*args, None)[1]
        if not scores.is_floating_point() or not scores.dim() or not scores.numel():
            return None
        if dimension not in (-1, scores.dim() - 1) or scores.shape[-1] > _MOST_EXPERTS:
            return None
        module, experts = _running_module(), scores.shape[-1]
        if module is None or not (is_topk or _ROUTER_CLASS.search(type(module).__name__)):
            return None
        tokens = scores.numel() // experts
        if is_topk:
            return self.choose(module, tokens, experts, args[1], line)
        return self._choose_next_best(module, tokens, experts, line)

    def choose(
        self, module: torch.nn.Module, tokens: int, experts: int, count: int, line: str = ""
    ) -> torch.Tensor:
        """`count` distinct experts for each of the module's next tokens, on the host."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            router = self._router(module, experts, line)
            return self._noted(router, self._scores(router, tokens).topk(count).indices)

    def _choose_next_best(
        self, module: torch.nn.Module, tokens: int, experts: int, line: str
    ) -> torch.Tensor:
        """Such a router masks its first choice, and takes the maximum again on another line."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            router = self._router(module, experts, None)
            if line not in router.lines:
                router.lines.append(line)
            rank = router.lines.index(line)
            order = self._scores(router, tokens, again=rank > 0).argsort(descending=True)
            return self._noted(router, order[:, rank % experts, None])

    def _noted(self, router: _Router, chosen: torch.Tensor) -> torch.Tensor:
        if self._log is not None:
            self._log.append((router.number, chosen))
        return chosen

    def _router(self, module: torch.nn.Module, experts: int, line: str | None) -> _Router:
        routers = self._of_module.setdefault(module, {})
        if (experts, line) not in routers:
            ranks = _uniform(self._generator, experts).argsort() + 1
            popularity = -self._exponent * ranks.float().log()
            noise = _gumbel(self._generator, experts)
            routers[experts, line] = _Router(self.routers, popularity, noise)
            self.routers += 1
        return routers[experts, line]

    def _scores(self, router: _Router, tokens: int, again: bool = False) -> torch.Tensor:
        earlier = _recomputed(router, tokens)
        if again and not earlier and router.passes[-1].tokens == tokens:
            earlier = router.passes[-1]
        if earlier:
            return router.popularity + self._noise(earlier)
        seed = int(torch.randint(1 << 62, (), generator=self._generator, device="cpu"))
        position = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        router.passes.append(_Pass(seed, tokens, router.noise, position, torch.is_grad_enabled()))
        noise = self._noise(router.passes[-1])
        router.noise = noise[-1].clone()
        return router.popularity + noise

    def _noise(self, of: _Pass) -> torch.Tensor:
        """An expert keeps its noise from one token to the next with the probability of reuse,
        which leaves the share of each expert as it is."""
        generator, shape = torch.Generator().manual_seed(of.seed), (of.tokens, len(of.inherited))
        fresh = _gumbel(generator, *shape)
        if not self._reuse:
            return fresh
        rows = torch.arange(1, of.tokens + 1, device="cpu")[:, None]
        last_drawn = (rows * (_uniform(generator, *shape) >= self._reuse)).cummax(0).values
        return torch.cat([of.inherited[None], fresh]).gather(0, last_drawn)
