"""Usage: run.py WHEEL

Installs the wheel beside this interpreter's PyTorch, outside the checkout, and runs train.py from
there: a full fine-tune of SmolLM2-135M on the text of the Apache licence, on the simulator with
real numerics. On a GPU that is too small it must die without offload. Under offload:all, and again
when resumed from a checkpoint, and with a disk and little RAM, it must give the bits that
PyTorch's allocator gives with room.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from release import install  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M"
MEMORY_MIB, PINNED_MIB = 1024, 256
ROOMY, SMALL = "card:t4", f"card:t4,memory:{MEMORY_MIB}M,pinned:{PINNED_MIB}M"
PAGING = "backend:pageweave,offload:all,verbose:on"
HOST_MIB = 102  # a fifth of the weights in fp32


class Job:
    def __init__(self, wheel, folder):
        self.folder = folder
        self.interpreter, self.bench = install(wheel, sys.executable, folder / "environment")
        self.model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        shutil.copy(HERE / "train.py", folder)
        shutil.copy(HERE.parents[1] / "LICENSE", folder)

    def run(self, name, card, setting, *options):
        variables = {
            key: value
            for key, value in os.environ.items()
            if not re.fullmatch(r".*ALLOC_CONF|_?PAGEWEAVE_.*|SIMGPU.*", key)
        }
        variables |= {
            "PYTHONPATH": str(self.bench),
            "PYTORCH_CUDA_ALLOC_CONF": setting,
            # The CPU's results depend on its number of threads.
            "OMP_NUM_THREADS": "1",
        }
        command = [self.interpreter, "-m", "simgpu", "--numerics", "--set", card]
        command += ["--counters", f"{name}.json", "train.py", self.model, "LICENSE", name, *options]
        began = time.monotonic()
        done = subprocess.run(
            command, env=variables, cwd=self.folder, capture_output=True, text=True
        )
        print(f"{name}: {setting} on {card} ({time.monotonic() - began:.0f} s)", flush=True)
        return done

    def dies(self, name, card, setting):
        done = self.run(name, card, setting)
        assert done.returncode, "the job fits without offload"
        assert "OutOfMemoryError" in done.stderr, done.stderr
        print("  runs out of memory")

    def finishes(self, name, card, setting, *options):
        """Returns each step's loss, a digest of the last weights saved, and the text it writes."""
        done = self.run(name, card, setting, *options)
        assert done.returncode == 0, done.stderr
        found = re.findall(r"^loss of step (\d+): (\S+)$", done.stdout, re.M)
        losses = {int(step): float(loss) for step, loss in found}
        weights = self.folder / name / "checkpoint-5" / "model.safetensors"
        digest = hashlib.sha256(weights.read_bytes()).hexdigest()
        shutil.rmtree(weights.parent)
        peaks = json.loads((self.folder / f"{name}.json").read_text())
        print(f"  losses {losses}\n  weights {digest}")
        print(
            f"  the simulator counted at most {peaks['held_peak'] >> 20} MiB on the GPU, "
            f"and {peaks['pinned_peak'] >> 20} MiB pinned"
        )
        for line in re.findall(r"^pageweave: .*", done.stderr, re.M):
            print(f"  {line}")
        [text] = re.findall(r"^text: (.*)$", done.stdout, re.M)
        print(f"  text {text}")
        return losses, digest, text


def check(job):
    losses, weights, text = job.finishes("with-room", ROOMY, "backend:native")
    assert list(losses) == [1, 2, 3, 4, 5]
    # A model with random weights would start at the logarithm of its vocabulary, 10.8.
    assert all(0 < loss < 5 for loss in losses.values())
    shutil.rmtree(job.folder / "with-room")
    job.dies("native", SMALL, "backend:native")
    job.dies("no-offload", SMALL, "backend:pageweave")
    assert job.finishes("paged", SMALL, PAGING) == (losses, weights, text)
    resumed = job.finishes("resumed", SMALL, PAGING, "--resume", "paged/checkpoint-3")
    assert resumed == ({step: losses[step] for step in (4, 5)}, weights, text)
    on_disk = f"{PAGING},host_limit:{HOST_MIB}M,disk:{job.folder}"
    assert job.finishes("on-disk", SMALL, on_disk) == (losses, weights, text)
    print("The losses, the weights and the text are the same, bit for bit. The GPU was simulated.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        check(Job(os.path.abspath(sys.argv[1]), Path(scratch)))
