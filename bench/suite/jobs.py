"""Real transformers and PEFT jobs, recorded as traces on the simulated GPU and then kept."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

from . import children, traces


def _finetune(steps: int, *arguments: str) -> Iterable[object]:
    from workloads import finetune

    options = finetune.parse([f"--steps={steps}", "--checkpointing=reentrant", *arguments])
    return finetune.train(finetune.build(options), options)


def _t5(steps: int) -> Iterable[object]:
    from workloads import t5

    return t5.train(min(steps, 12))


def _hubert(steps: int) -> Iterable[object]:
    from workloads import hubert

    return hubert.train(steps, batch=8, seconds=(2, 15), half=False)


def _other(name: str) -> Callable[[int], Iterable[object]]:
    def run(steps: int) -> Iterable[object]:
        from workloads import others

        return getattr(others, name)(steps)  # type: ignore[no-any-return]

    return run


JOBS: dict[str, Callable[[int], Iterable[object]]] = {
    "llama": _finetune,
    "llama_fixed": lambda steps: _finetune(steps, "--tokens", "1024", "1024"),
    "t5": _t5,
    "evaluation": _other("concatenate_logits"),
    "generation": _other("generate"),
    "audio": _hubert,
    "vision": _other("classify_images"),
    "two_streams": _other("train_on_two_streams"),
}


def _allocations_so_far() -> int:
    import pageweave

    return int(pageweave.stats()["devices"][0]["total_blocks"])


def _with_step_lines(lines: Iterable[str], ends: list[int]) -> Iterable[str]:
    """A step is a batch, with or without the optimizer's, and ends just before the next one's
    first allocation. Tearing down is left out."""
    counts, remaining = itertools.count(), list(ends)
    for line in lines:
        if line[0] == "a" and next(counts) == remaining[0]:
            yield "s\n"
            remaining.pop(0)
            if not remaining:
                return
        if line[0] != "s":
            yield line


def record(name: str, steps: int) -> traces.Trace:
    import workloads

    versions = [metadata.version(each) for each in ("torch", "transformers", "peft")]
    sources = [each.read_text() for each in sorted(Path(workloads.__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(repr((versions, sources)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pageweave", "traces")
    path = cache / f"{name}-{steps}-{digest}.csv"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            raw, marked = Path(scratch, "raw"), Path(scratch, "marked")
            conf = f'backend:pageweave,trace:"{raw}"'
            ends = children.run(__name__, [name, steps], conf, "card:t4,memory:80G")
            with raw.open() as lines:
                marked.write_text("".join(_with_step_lines(lines, ends)))
            marked.replace(path)
    trace = traces.read(path)
    trace.name = name
    return trace


def in_child(name: str, steps: int) -> list[int]:
    import torch

    ends = [_allocations_so_far() for _ in JOBS[name](steps)]
    torch.empty(1, device="cuda")
    return ends
