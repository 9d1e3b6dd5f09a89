"""What other libraries are trusted to do with addresses. Other code may do anything with them.

A row names the releases whose source was read. Its claims that a function only reads hold for those
releases alone, since a missed write would be lost without a sign. Its other claims hold for any.
"""

import re
from typing import NamedTuple


class Library(NamedTuple):
    checked: tuple[str, str]
    """The oldest and the newest release."""

    keys: tuple[str, ...] = ()
    """Modules and functions that keep an address only to tell storages apart."""

    couriers: tuple[str, ...] = ()
    """Functions that return an address, so that it is their caller who takes it."""

    launchers: tuple[str, ...] = ()
    """Functions and methods that launch kernels on the current stream, and keep no pointer."""

    readers: tuple[str, ...] = ()
    """Launchers that write to none of their arguments but `out`."""

    declares_writes: bool = False
    """Its operators write only to the arguments that their schemas mark."""


def _in(module: str, names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names.split())


LIBRARIES = {
    "accelerate": Library(
        ("1.3", "1.15"),
        keys=(
            "accelerate.accelerator",
            "accelerate.big_modeling",
            "accelerate.hooks",
            "accelerate.utils.modeling",
        ),
    ),
    "bitsandbytes": Library(
        ("0.45", "0.51"),
        couriers=("bitsandbytes.functional:get_ptr",),
        launchers=_in(
            "bitsandbytes.functional",
            """batched_igemm dequantize_no_absmax elementwise_func estimate_quantiles
            extract_outliers get_row_absmax histogram_scatter_add_2d igemm int8_mm_dequant
            int8_vectorwise_quant nvidia_transform optimizer_update_32bit optimizer_update_8bit
            optimizer_update_8bit_blockwise percentile_clipping quantize_4bit quantize_blockwise
            quantize_no_absmax spmm_coo spmm_coo_very_sparse transform""",
        ),
        readers=_in(
            "bitsandbytes.functional",
            "dequantize_4bit dequantize_blockwise gemv_4bit int8_linear_matmul",
        ),
        declares_writes=True,
    ),
    "huggingface_hub": Library(
        ("0.36", "1.33"),
        keys=("huggingface_hub.serialization._torch",),
        couriers=("huggingface_hub.serialization._torch:storage_ptr",),
    ),
    "peft": Library(("0.14", "0.22"), keys=("peft.utils.other:id_tensor_storage",)),
    "safetensors": Library(
        ("0.8", "0.8"),
        keys=_in(
            "safetensors.torch",
            "_end_ptr _filter_shared_not_shared _find_shared_tensors _is_complete",
        ),
    ),
    "torch": Library(
        ("2.3", "2.11"),
        keys=(
            *_in("torch._dynamo.utils", "clone_input skip_frame_if_in_functorch_mode"),
            "torch.autograd.graph",
            "torch.distributed.checkpoint._state_dict_stager:_offload_tensor",
            "torch.export.pt2_archive._package_weights",
            "torch.nn.modules.rnn",
            "torch.serialization",
        ),
        couriers=(
            "torch._tensor:__torch_function__",
            "torch.overrides:handle_torch_function",
            "torch.utils._device:__torch_function__",
        ),
        launchers=(
            "torch._inductor.runtime.triton_heuristics:CachingAutotuner.run",
            "torch._inductor.triton_heuristics:CachingAutotuner.run",
            "torch.cuda._utils:_CudaKernel.__call__",
            "torch.cuda.jiterator:_JittedFunction.__call__",
        ),
    ),
    "transformers": Library(
        ("4.48", "5.17"),
        keys=("transformers.modeling_utils", "transformers.pytorch_utils", "transformers.trainer"),
    ),
    "triton": Library(
        ("2.3", "3.6"),
        launchers=(
            "triton.backends.nvidia.driver:CudaLauncher.__call__",
            "triton.runtime.interpreter:InterpretedFunction.run",
            "triton.runtime.jit:JITFunction.run",
        ),
    ),
    "unsloth": Library(
        ("2025.1", "2026.10"),
        keys=(
            "unsloth.kernels.rms_layernorm:_save_output_ok",
            "unsloth.kernels.utils:_fast_lora_weights",
            "unsloth.models.diffusion:_refuse_tied_lora_merge",
            "unsloth.save:_snapshot_dispatch_state",
        ),
        launchers=(
            "unsloth.kernels.triton_launch:launch",
            *_in("unsloth.kernels.utils", "_fast_dequantize_ctypes _fast_gemv_ctypes"),
        ),
        readers=_in("unsloth.kernels.utils", "_gemv_rows fast_dequantize fast_gemv"),
        declares_writes=True,
    ),
}


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def was_checked(package: str) -> bool:
    """Whether the installed release of this library is one whose source was read."""
    from importlib import metadata

    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return False
    oldest, newest = map(_release, LIBRARIES[package].checked)
    return oldest <= _release(version) <= newest
