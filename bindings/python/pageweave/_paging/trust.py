"""What other libraries are trusted to do with addresses. Other code may do anything with them.

A claim that code only reads holds just for the releases that the table of patches names, since a
missed write would be lost without a sign. The other claims hold for any release.
"""

from typing import NamedTuple


class Library(NamedTuple):
    keys: tuple[str, ...] = ()
    """Modules and functions that keep an address only to tell storages apart."""

    couriers: tuple[str, ...] = ()
    """Functions that return an address, so that it is their caller who takes it."""

    declares_writes: bool = False
    """Its operators write only to the arguments that their schemas mark."""


def _in(module: str, names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names.split())


LIBRARIES = {
    "accelerate": Library(
        keys=(
            "accelerate.accelerator",
            "accelerate.big_modeling",
            "accelerate.hooks",
            "accelerate.utils.modeling",
        ),
    ),
    "bitsandbytes": Library(
        couriers=("bitsandbytes.functional:get_ptr",),
        declares_writes=True,
    ),
    "huggingface_hub": Library(
        keys=("huggingface_hub.serialization._torch",),
        couriers=("huggingface_hub.serialization._torch:storage_ptr",),
    ),
    "peft": Library(keys=("peft.utils.other:id_tensor_storage",)),
    "safetensors": Library(
        keys=_in(
            "safetensors.torch",
            "_end_ptr _filter_shared_not_shared _find_shared_tensors _is_complete",
        ),
    ),
    "torch": Library(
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
    ),
    "transformers": Library(
        keys=("transformers.modeling_utils", "transformers.pytorch_utils", "transformers.trainer"),
    ),
    "triton": Library(),
    "unsloth": Library(
        keys=(
            "unsloth.kernels.rms_layernorm:_save_output_ok",
            "unsloth.kernels.utils:_fast_lora_weights",
            "unsloth.models.diffusion:_refuse_tied_lora_merge",
            "unsloth.save:_snapshot_dispatch_state",
        ),
        declares_writes=True,
    ),
}
