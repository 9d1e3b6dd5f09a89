"""`pageweave.lean`: a causal language model without attention matrices or whole logits."""

import functools
import inspect
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar

import torch

from .._library import say
from .head import HeadPass, rows_per_chunk
from .logits import defer

Model = TypeVar("Model", bound=torch.nn.Module)

# Their logits are lm_head of the decoder's output, capped where the configuration says so.
_KNOWN = {
    f"{family}ForCausalLM"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
}
_ATTENTION = "pageweave_sdpa"
_FOR_THE_HEAD = ("labels", "logits_to_keep", "num_logits_to_keep", "return_dict")


def _attend(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """The memory-efficient kernel needs as many key and value heads as there are query heads."""
    from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

    key, value = (repeat_kv(each, query.shape[1] // each.shape[1]) for each in (key, value))
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(ungrouped, query, key, value, *args, **kwargs)


def _slim_attention(model: Any) -> None:
    import transformers
    from transformers.integrations import sdpa_attention

    current = model.config._attn_implementation
    if current == "eager" and getattr(model.config, "attn_logit_softcapping", None):
        say("lean keeps this model's eager attention, since no other applies its soft cap")
    elif current in ("eager", "sdpa") and hasattr(sdpa_attention, "use_gqa_in_sdpa"):
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        masks = transformers.AttentionMaskInterface
        masks.register(_ATTENTION, masks()["sdpa"])
        model.config._attn_implementation = _ATTENTION
    elif current == "eager":
        # These releases repeat the heads themselves.
        model.config._attn_implementation = "sdpa"


def _loss_and_logits(model: Any, hidden: torch.Tensor, options: dict[str, Any]) -> tuple[Any, Any]:
    ignored = options.get("ignore_index", -100)
    targets = options.get("shift_labels")
    if targets is None:
        targets = torch.nn.functional.pad(options["labels"][..., 1:], (0, 1), value=ignored)

    def summed(logits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(
            logits.float(), wanted.to(logits.device), ignore_index=ignored, reduction="sum"
        )

    cap = getattr(model.config, "final_logit_softcapping", None)
    head = HeadPass(model.lm_head, cap, hidden, rows_per_chunk(model.config.vocab_size))
    total, stand_ins = head.run(hidden, targets.flatten(), summed)
    count = options.get("num_items_in_batch")
    count = (targets != ignored).sum() if count is None else count
    loss = total / (count.to(total.device) if torch.is_tensor(count) else count)
    return loss, defer(head, hidden.shape[:-1], stand_ins)


@torch.compiler.disable
def _output(model: Any, decoded: Any, options: dict[str, Any]) -> Any:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    loss, logits = _loss_and_logits(model, decoded[0], options)
    rest = {name: decoded.get(name) for name in ("past_key_values", "hidden_states", "attentions")}
    output = CausalLMOutputWithPast(loss=loss, logits=logits, **rest)
    as_dict = options.get("return_dict")
    return (
        output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()
    )


@functools.cache
def _lean_class(original: Any, decoder: Any) -> type:
    """A subclass, so that copies and replicas of the model are lean too."""
    parameters = list(inspect.signature(original.forward).parameters)[1:]
    accepted = inspect.signature(decoder.forward).parameters
    accepts_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    names_accepted = tuple(accepted)

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.update({parameters[position]: value for position, value in enumerate(args)})
        kept = kwargs.get("logits_to_keep", kwargs.get("num_logits_to_keep", 0))
        if kwargs.get("labels") is None or torch.is_tensor(kept) or kept:
            return original.forward(self, **kwargs)
        inputs = {
            name: value
            for name, value in kwargs.items()
            if name not in _FOR_THE_HEAD and (accepts_any or name in names_accepted)
        }
        return _output(self, self.model(**inputs, return_dict=True), kwargs)

    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (original,), {"forward": forward, "_is_lean": True, **names})


def _reason_to_refuse(model: Any) -> str | None:
    kind = type(model)
    if kind.__name__ not in _KNOWN or not kind.__module__.startswith("transformers.models."):
        return f"it knows the heads of {', '.join(sorted(_KNOWN))} alone"
    if inspect.unwrap(kind.forward).__globals__["__name__"] != kind.__module__:
        return "another library has replaced its forward"
    if getattr(model.loss_function, "__name__", "") != "ForCausalLMLoss":
        return "it has a loss function of its own"
    return None


def lean(model: Model) -> Model:
    """Changes the model in place, before or after PEFT wraps it. Results change by rounding."""
    inner: Any = model
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    if getattr(inner, "_is_lean", False):
        return model
    if reason := _reason_to_refuse(inner):
        raise ValueError(f"pageweave.lean cannot be used on {type(inner).__name__}: {reason}")
    _slim_attention(inner)
    inner.__class__ = _lean_class(inner.__class__, inner.model.__class__)
    # A model that accelerate has spread over several cards calls this instead.
    if "_old_forward" in vars(inner):
        inner._old_forward = MethodType(type(inner).forward, inner)
    return model
