"""Ways to save and to resume, and the RAM that each takes.

Run it for the figures in the manual: python checkpoint_jobs.py --help
"""

import argparse
import contextlib
import ctypes
import gc
import hashlib
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import small_llama
from harness import OURS, call
from paging import in_host_pages, is_paging

ROWS = [dict.fromkeys(("input_ids", "labels"), small_llama.tokens(n, 4)) for n in range(8)]


def status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def simulated_gpus_pages():
    """The simulator keeps the GPU's memory in RAM, where a page counts as resident once for each
    address that it is mapped at. A real GPU's memory takes no RAM."""
    mappings = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r"/memfd:simgpu .*\n(?:.*\n)*?Rss: +(\d+)", mappings))) * 1024


def llama(layers, seed=0):
    """Each layer has 16 MiB of weights."""
    torch.manual_seed(seed)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=512,
        intermediate_size=2048 if layers else 8,
        num_attention_heads=4,
        vocab_size=len(small_llama.WORDS),
        attn_implementation="eager",
        use_cache=False,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config)


def loss_of(model):
    tokens = ROWS[0]["input_ids"][None].cuda()
    return model(input_ids=tokens, labels=tokens).loss


def step(model, optimizer):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()


class Job:
    """`save` and `resume` run in different processes. Each marks the part that is measured."""

    # The state, as a multiple of the weights. AdamW has two moments for each.
    copies = 1

    def __init__(self, folder, layers, empties_first=False):
        self.folder, self.layers, self.empties_first = Path(folder), layers, empties_first
        self.baseline, self.gpus_at_start = status("VmRSS"), simulated_gpus_pages()
        self.peak = self.peak_on_host = self.added = 0

    @contextlib.contextmanager
    def measured(self):
        # The simulator's kernels leave their temporaries in malloc's heap.
        ctypes.CDLL(None).malloc_trim(0)
        if self.empties_first:
            torch.cuda.empty_cache()
        Path("/proc/self/clear_refs").write_text("5")
        before, gpus_before = status("VmRSS"), simulated_gpus_pages()
        yield
        # The simulator's host pages would pass for the GPU's, and be left out of the peak.
        assert not (is_paging() and in_host_pages())
        # The GPU's share at the moment of the peak is not known, so the smaller end stands for it.
        gpus = min(gpus_before, simulated_gpus_pages())
        peak = status("VmHWM") - self.baseline
        self.peak = max(self.peak, peak)
        self.peak_on_host = max(self.peak_on_host, peak - (gpus - self.gpus_at_start))
        self.added = max(self.added, status("VmHWM") - before)


class Pretrained(Job):
    def save(self):
        model = llama(self.layers)
        with self.measured():
            model.save_pretrained(self.folder)
        return model

    def resume(self):
        with self.measured():
            return LlamaForCausalLM.from_pretrained(
                self.folder, device_map={"": 0}, attn_implementation="eager"
            )


class PretrainedThenMoved(Pretrained):
    def resume(self):
        with self.measured():
            return LlamaForCausalLM.from_pretrained(self.folder, attn_implementation="eager").cuda()


class PretrainedInHalf(Pretrained):
    def resume(self):
        with self.measured():
            return LlamaForCausalLM.from_pretrained(
                self.folder, device_map={"": 0}, torch_dtype=torch.bfloat16
            )


class Safetensors(Job):
    def save(self):
        model = llama(self.layers)
        with self.measured():
            save_file(model.state_dict(), self.folder / "model.safetensors")
        return model

    def resume(self):
        model = llama(self.layers, seed=1)
        with self.measured():
            model.load_state_dict(load_file(self.folder / "model.safetensors"))
        return model


class TorchSave(Job):
    copies, map_location = 3, "cpu"

    def start(self, seed):
        model = llama(self.layers, seed)
        return model, torch.optim.AdamW(model.parameters())

    def save(self):
        model, optimizer = self.start(seed=0)
        step(model, optimizer)
        with self.measured():
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, self.folder / "state.pt")
        step(model, optimizer)
        return model

    def resume(self):
        model, optimizer = self.start(seed=1)
        with self.measured():
            state = torch.load(self.folder / "state.pt", self.map_location, weights_only=True)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            del state
        step(model, optimizer)
        return model


class TorchSaveToTheGpu(TorchSave):
    map_location = None


class Trained(Job):
    copies = 3

    def train(self, seed, checkpoint, methods):
        settings = small_llama.arguments(self.folder, False, max_steps=2, save_steps=1)
        settings["gradient_checkpointing"] = False
        trainer = Trainer(llama(self.layers, seed), TrainingArguments(**settings), None, ROWS)
        # Older releases of transformers cannot read their own file of random states.
        trainer._load_rng_state = lambda _: None
        for name in methods:
            setattr(trainer, name, self.measured()(getattr(trainer, name)))
        # Only the first step's checkpoint is wanted.
        save = trainer._save_checkpoint
        trainer._save_checkpoint = lambda *a, **k: trainer.state.global_step > 1 or save(*a, **k)
        trainer.train(checkpoint)
        return trainer.model

    def save(self):
        return self.train(0, None, ["_save_checkpoint"])

    def resume(self):
        methods = ["_load_from_checkpoint", "_load_optimizer_and_scheduler"]
        return self.train(1, str(self.folder / "checkpoint-1"), methods)


WAYS = {
    each.__name__: each
    for each in (
        Pretrained,
        PretrainedThenMoved,
        PretrainedInHalf,
        Safetensors,
        TorchSave,
        TorchSaveToTheGpu,
        Trained,
    )
}


class Outcome(NamedTuple):
    """All but the loss are multiples of the state. `peak` counts the simulated GPU's pages too."""

    peak: float
    peak_on_host: float
    added: float
    loss: float


def run(way, half, folder, layers, empties_first):
    """`empties_first` gives back the memory that a training step's gradients have left."""
    # What the first use of each library takes is not the state's.
    with tempfile.TemporaryDirectory() as scratch:
        rehearsal = WAYS[way](scratch, 0)
        rehearsal.save()
        loss_of(rehearsal.resume())
    gc.collect()
    job = WAYS[way](folder, layers // WAYS[way].copies, empties_first)
    model = getattr(job, half)()
    state = job.copies * sum(weight.nbytes for weight in model.parameters())
    with torch.no_grad():
        sizes = (each / state for each in (job.peak, job.peak_on_host, job.added))
        return Outcome(*sizes, loss_of(model.eval()).item())


def digests(folder):
    files = [*Path(folder).rglob("*.safetensors"), *Path(folder).rglob("*.pt")]
    return {file.name: hashlib.sha1(file.read_bytes()).hexdigest() for file in files}


def main():
    # A child finds a function by the name of its module.
    from checkpoint_jobs import run

    parser = argparse.ArgumentParser()
    parser.add_argument("ways", nargs="*", default=WAYS, help=", ".join(WAYS))
    parser.add_argument("--state", type=int, default=768, help="in MiB, a multiple of 48")
    parser.add_argument("--device-limit", default="32M")
    parser.add_argument("--empty-first", action="store_true", help=run.__doc__)
    chosen = parser.parse_args()
    conf = f"{OURS},offload:all,device_limit:{chosen.device_limit}"
    for way in chosen.ways:
        with tempfile.TemporaryDirectory() as folder:
            for half in ("save", "resume"):
                arguments = way, half, folder, chosen.state // 16, chosen.empty_first
                found, said = call(run, *arguments, conf=conf, numerics=True)
                figures = f"peak {found.peak_on_host:.2f}, added {found.added:.2f}"
                print(f"{way} {half}: {figures}", *said)


if __name__ == "__main__":
    main()
