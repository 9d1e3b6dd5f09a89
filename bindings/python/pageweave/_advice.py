"""The words of an out-of-memory error that are about transformers. Attention matrices and logits
are recognised from who is asking.
"""

import ctypes
import sys
from collections.abc import Iterator
from types import FrameType

import torch

from ._library import check, library

CURES = {
    "attention": "attention matrices, which grow with the square of the length. "
    "pageweave.lean(model), or lean:on in PYTORCH_CUDA_ALLOC_CONF, never builds them.",
    "logits": "logits over the whole vocabulary. pageweave.lean(model), or lean:on in "
    "PYTORCH_CUDA_ALLOC_CONF, chunks the loss.",
}
# In the order of pageweave_cause.
_TRAINER_CURES = (
    b"Trainer does this when it concatenates the logits of an evaluation on the card; set "
    b"eval_accumulation_steps=1.",
    b"In Trainer's evaluation, that is per_device_eval_batch_size.",
)
_FUNCTIONS = {
    "sdpa_attention_forward": "attention",
    "eager_attention_forward": "attention",
    "ForCausalLMLoss": "logits",
}
_NODES = {
    "SafeSoftmaxBackward0": "attention",
    "SoftmaxBackward0": "attention",
    "BmmBackward0": "attention",
    "LogSoftmaxBackward0": "logits",
    "NllLossBackward0": "logits",
}
_TEXTS = {
    kind: ctypes.create_string_buffer(f"This request is for {text}".encode())
    for kind, text in CURES.items()
}


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _kind_of_request() -> str | None:
    names = [frame.f_code.co_name for frame in _frames()]
    modules = [
        frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_name == "forward"
    ]
    if not names[names.index("_advise") + 1 :]:
        # Backward's own thread, with no Python under it.
        node = torch._C._current_autograd_node()
        return _NODES.get(node.name()) if node else None
    is_head = len(modules) >= 2 and getattr(modules[1], "lm_head", None) is modules[0]
    kinds = (_FUNCTIONS[name] for name in names if name in _FUNCTIONS)
    kind = "logits" if is_head else next(kinds, None)
    # These want the logits.
    return None if kind == "logits" and {"prediction_step", "generate"} & set(names) else kind


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
def _advise(size: int) -> int | None:
    may_help = "transformers.modeling_utils" in sys.modules and "pageweave._lean" not in sys.modules
    kind = _kind_of_request() if may_help and 32 * size >= torch.cuda.memory_reserved() else None
    return ctypes.addressof(_TEXTS[kind]) if kind else None


def offer_to(adapter: ctypes.CDLL) -> None:
    adapter.pageweave_adapter_set_adviser(_advise)
    for cause, text in enumerate(_TRAINER_CURES):
        check(library().pageweave_set_cure(cause, text))
