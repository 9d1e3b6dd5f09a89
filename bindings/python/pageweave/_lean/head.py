"""A model's head over one batch of hidden states, run in chunks and able to run again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import _get_autocast_kwargs, checkpoint

_Randomness = list[torch.Tensor]


def rows_per_chunk(vocabulary: int) -> int:
    """A chunk of fp32 logits is 256 MiB."""
    return max(1, 2**26 // vocabulary)


class _StandIn(torch.autograd.Function):
    """Holds a chunk's place in the graph, and none of its values."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return logits.new_empty_strided(logits.shape, (0, 0))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


class HeadPass:
    """Running the head again is right only if it is still the same function. Fused optimizers,
    adapters and `.data` all change it without a trace, so that is tested: it must give the same
    bits for a fixed, dense input."""

    def __init__(self, module: torch.nn.Module, cap: float | None, hidden: torch.Tensor, size: int):
        self._module, self._cap, self._size = module, cap, size
        rows = hidden.detach().flatten(0, -2)
        # An inference tensor does not count its changes.
        with torch.inference_mode(False):
            self._hidden = rows.clone() if rows.is_inference() else rows
        self._version = self._hidden._version
        devices = {hidden.device, *(weight.device for weight in module.parameters())}
        self._generators = [
            torch.cuda.default_generators[each.index] for each in devices if each.type == "cuda"
        ] or [torch.default_generator]
        self._autocast = _get_autocast_kwargs("cuda")[not hidden.is_cuda]
        self._excluded_keys = torch._C._dispatch_tls_local_exclude_set()
        self._first_randomness = self._randomness()
        self._chunk_randomness: list[_Randomness] = []
        self._fingerprint, self._is_random = self._probe()

    @contextlib.contextmanager
    def dispatching_as_in_forward(self) -> Iterator[None]:
        """Below autograd, operators such as `linear` could otherwise take another path."""
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, self._excluded_keys), torch.no_grad():
            yield

    def _logits(self, rows: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._module(rows)
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    def _randomness(self) -> _Randomness:
        return [generator.get_state() for generator in self._generators]

    @contextlib.contextmanager
    def _as_in_forward(self, randomness: _Randomness) -> Iterator[None]:
        # Autocast would go on using a weight that it had cast here, with no gradient.
        autocast = self._autocast | {"cache_enabled": False}
        with contextlib.ExitStack() as undo:
            for generator, state in zip(self._generators, randomness, strict=True):
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            with torch.autocast(self._hidden.device.type, **autocast), torch.no_grad():
                yield

    def _probe(self) -> tuple[torch.Tensor, bool]:
        """The head's answer, and whether it drew random numbers for it."""
        hidden = self._hidden
        with self._as_in_forward(self._first_randomness):
            steps = torch.arange(1, hidden.shape[-1] + 1, device=hidden.device)
            answer = self._module(steps.float().square().sin().to(hidden.dtype)[None])
            states = zip(self._randomness(), self._first_randomness, strict=True)
            drew = any(not torch.equal(now, then) for now, then in states)
            return answer.nan_to_num(), drew

    def _require_unchanged(self, advice: str) -> None:
        if self._hidden.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        now, then = self._probe()[0], self._fingerprint
        changed = torch.tensor(self._hidden._version != self._version, device=then.device)
        changed |= now.shape != then.shape or (now.to(then.device) != then).any()
        if changed:
            raise RuntimeError(
                "pageweave.lean computes logits again when they are needed, and the head or the "
                f"hidden states have changed since the forward pass; {advice} before the "
                "optimizer's step, and with the same adapters on"
            )

    def run(
        self,
        hidden: torch.Tensor,
        targets: torch.Tensor,
        loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The sum of the chunks' losses, and a stand-in for each chunk's logits."""
        unchecked = False

        def one_chunk(rows: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, Any]:
            nonlocal unchecked
            if unchecked:
                self._require_unchanged("call backward")
                unchecked = False
            logits = self._logits(rows)
            return loss_of(logits, wanted), _StandIn.apply(logits)

        results = []
        size = self._size
        for chunk in zip(hidden.flatten(0, -2).split(size), targets.split(size), strict=True):
            self._chunk_randomness += [self._randomness()] if self._is_random else []
            results.append(checkpoint(one_chunk, *chunk, use_reentrant=False))
        unchecked = True
        losses, stand_ins = zip(*results, strict=True)
        return torch.stack(losses).sum(), list(stand_ins)

    def pieces(self, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The logits of the rows with these numbers, a chunk at a time, each after its positions
        in `rows`. Under dropout they are the very ones that the loss saw."""
        self._require_unchanged("read them")
        size, positions = self._size, torch.arange(len(rows), device="cpu")
        if not self._is_random:
            for wanted in positions.split(size):
                with self._as_in_forward(self._first_randomness):
                    logits = self._logits(self._hidden[rows[wanted]])
                yield wanted, logits
            return
        for chunk in (rows // size).unique().tolist():
            wanted = positions[rows // size == chunk]
            with self._as_in_forward(self._chunk_randomness[chunk]):
                logits = self._logits(self._hidden[chunk * size :][:size])
            yield wanted, logits[rows[wanted] % size]
