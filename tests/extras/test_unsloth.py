"""The drop-in, against the installed release of Unsloth."""

import functools
import sys
from importlib.metadata import version

import pytest
import torch

import pageweave
import simgpu
import small_llama
from harness import MIB, NATIVE, OURS, call

EARLY = version("unsloth").startswith("2025.1.")
# Over Unsloth's own threshold for offloading.
ROWS, WIDTH = 40 * 1024, 32
SETTINGS = {
    "numerics": True,
    "TRITON_INTERPRET": "1",
    "UNSLOTH_COMPILE_DISABLE": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
}


def moved():
    return pageweave.stats()["offload"]["bytes_to_device"]


def import_unsloth():
    if not EARLY:
        # Its kernels have no twin on the CPU, and Unsloth then uses PyTorch's attention.
        sys.modules["xformers"] = None
    import unsloth
    from unsloth_zoo import gradient_checkpointing as zoo

    return unsloth, zoo


def plain(layer, hidden):
    return torch.utils.checkpoint._old_CheckpointFunction.apply(layer, True, hidden)


def routes(zoo):
    """The ways by which a layer reaches Unsloth's offload, once its patch function has run."""
    from unsloth.models import llama

    yield functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    yield lambda layer, hidden: torch.utils.checkpoint.CheckpointFunction.apply(layer, True, hidden)
    yield lambda layer, hidden: llama.Unsloth_Offloaded_Gradient_Checkpointer.apply(
        lambda each: (layer(each),), hidden
    )[0]
    if not EARLY:

        def non_reentrant(layer, hidden):
            with zoo.non_reentrant_offload_hooks():
                run = torch.utils.checkpoint._unsloth_pristine_checkpoint
                return run(layer, hidden, use_reentrant=False)

        yield non_reentrant


def interleaved_gradients(run):
    torch.manual_seed(0)
    layers = [
        torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Dropout(0.2)).cuda()
        for _ in range(3)
    ]

    def forward():
        hidden = layers[0](torch.randn(ROWS, WIDTH).cuda())
        for layer in layers[1:]:
            hidden = run(layer, hidden)
        return hidden.square().mean()

    first, second = forward(), forward()
    second.backward()
    third = forward()
    first.backward()
    third.backward()
    return torch.stack([layer[0].weight.grad.cpu() for layer in layers])


def every_route():
    _, zoo = import_unsloth()
    if torch.cuda.get_allocator_backend() != "pageweave":
        pageweave.unsloth.patch()
    for _ in range(2):
        pinned = simgpu.counter("pinned")
        zoo.patch_unsloth_smart_gradient_checkpointing(torch.float16)
        assert simgpu.counter("pinned") == pinned
        expected = interleaved_gradients(plain)
        for route in routes(zoo):
            before, sent = moved(), pageweave.stats()["offload"]["bytes_to_host"]
            assert torch.equal(interleaved_gradients(route), expected)
            assert pageweave.stats()["offload"]["bytes_to_host"] - sent >= 6 * ROWS * WIDTH * 4
            # The second pass's last input is needed again before its copy has ended.
            assert moved() - before >= 5 * ROWS * WIDTH * 4
        zoo.unpatch_unsloth_smart_gradient_checkpointing()
        # The early releases never do unpatch.
        assert EARLY or torch.utils.checkpoint.CheckpointFunction.__name__ == "CheckpointFunction"


def write_back_only_changes():
    """The interpreter also writes back what a kernel only read, which would race with a copy."""
    from triton.runtime.interpreter import GridExecutor

    def write_back(_, args, host_args, kwargs, host_kwargs):
        pairs = zip([*args, *kwargs.values()], [*host_args, *host_kwargs.values()], strict=True)
        for on_card, on_host in pairs:
            if torch.is_tensor(on_card) and not torch.equal(on_card.cpu(), on_host):
                on_card.data.copy_(on_host.data)

    GridExecutor._restore_args_dev = write_back


def interpret_kernels():
    """Real numerics for Unsloth's kernels, through Triton's own interpreter."""
    from unsloth.kernels import cross_entropy_loss
    from unsloth.models import llama

    def attention(*heads, attn_bias):
        heads = (each.flatten(2, -2).transpose(1, 2) for each in heads)
        result = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return result.transpose(1, 2).contiguous()

    write_back_only_changes()
    # It is bound where the interpreter cannot reach it.
    cross_entropy_loss.triton_cast = lambda value, kind: value.to(kind)
    llama.xformers_attention = attention


def model_gradients(unsloth, mode):
    model, _ = unsloth.FastLanguageModel.from_pretrained(
        "llama",
        max_seq_length=1024,
        load_in_4bit=False,
        dtype=torch.float16,
        use_gradient_checkpointing=mode,
    )
    model = unsloth.FastLanguageModel.get_peft_model(model, r=8, use_gradient_checkpointing=mode)
    tokens = small_llama.tokens(0)[None].cuda()
    with torch.autocast("cuda", torch.float16):
        loss = model.train()(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return torch.cat([w.grad.flatten().cpu() for w in model.parameters() if w.requires_grad])


def whole_model():
    # Saved first, because Unsloth replaces parts of transformers.
    small_llama.base_model(width=512).save_pretrained("llama")
    small_llama.tokenizer().save_pretrained("llama")
    unsloth, _ = import_unsloth()
    interpret_kernels()
    expected = model_gradients(unsloth, True)
    assert expected.any()
    assert moved() == 0
    assert torch.equal(model_gradients(unsloth, "unsloth"), expected)
    return expected, moved()


def paged_model():
    unsloth, _ = import_unsloth()
    interpret_kernels()
    return model_gradients(unsloth, "unsloth"), moved()


@pytest.mark.parametrize(("conf", "cap"), [(OURS, "64M"), (NATIVE, "0")])
def test_every_route_is_exact_and_pins_nothing_of_its_own(conf, cap, tmp_path):
    call(every_route, conf=conf, card=f"pinned:{cap}", cwd=tmp_path, **SETTINGS)


def test_an_unchanged_script_gets_the_engine_and_may_outgrow_the_gpu(tmp_path):
    (expected, bytes_moved), said = call(whole_model, card="pinned:64M", cwd=tmp_path, **SETTINGS)
    assert bytes_moved >= 2 * 64 * 512 * 2
    assert not said
    tight = f"{OURS},offload:all,poison:on,device_limit:6M"
    (found, bytes_moved), _ = call(paged_model, conf=tight, cwd=tmp_path, **SETTINGS)
    assert torch.equal(found, expected)
    assert bytes_moved > 6 * MIB


def patched_in_mid_run():
    _, zoo = import_unsloth()
    zoo.patch_unsloth_smart_gradient_checkpointing(torch.float16)
    route = next(routes(zoo))
    hidden = torch.ones(ROWS, WIDTH, dtype=torch.float16, device="cuda", requires_grad=True)
    before = simgpu.counter("bytes_to_host")
    for _ in range(2):
        route(torch.sin, route(torch.sin, hidden)).sum().backward()
    assert simgpu.counter("bytes_to_host") - before > 2 * MIB
    assert moved() == 0

    pageweave.unsloth.patch()
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert torch.equal(interleaved_gradients(route), interleaved_gradients(plain))
    return moved()


def test_patch_works_in_a_running_notebook_and_tells_of_a_step_that_it_missed(tmp_path):
    bytes_moved, [notice] = call(patched_in_mid_run, conf=NATIVE, cwd=tmp_path, **SETTINGS)
    assert bytes_moved > 0
    assert "no layer offloaded" in notice


def peak_of_the_finetune():
    from workloads import finetune

    options = finetune.parse(["--checkpointing=unsloth", "--steps=2", "--tokens", "2048", "2048"])
    for _ in finetune.train(finetune.build(options), options):
        pass
    return simgpu.counter("held_peak"), moved()


def test_the_finetune_needs_no_more_of_the_card_than_with_unsloths_own(tmp_path):
    (theirs, none), _ = call(
        peak_of_the_finetune, conf=f"{OURS},offload:off", cwd=tmp_path, fresh=True
    )
    (ours, some), _ = call(peak_of_the_finetune, card="pinned:64M", cwd=tmp_path, fresh=True)
    assert (none, some) == (0, 2 * 27 * 48 * MIB)
    assert ours <= theirs
