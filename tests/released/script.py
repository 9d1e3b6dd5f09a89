"""A user's script from the first release. Never change it to make it pass."""

import json
import sys

import pageweave

pageweave.install(
    device_limit="4G",
    headroom=2**27,
    stitch=True,
    page_size="4 MiB",
    pinned_limit="1.5GiB",
    host_limit="2 gb",
    host_pool="pageweave",
    offload="asked",
    overflow=0,
    pinned_reuse="events",
    trace=sys.argv[1],
    verbose=False,
)

import torch  # noqa: E402
import transformers  # noqa: E402

x = torch.ones(2**20, device="cuda", requires_grad=True)
pageweave.checkpoint(torch.sin, x * 2, use_reentrant=True).sum().backward()
with pageweave.offload_activations():
    y = (x * 2).sin().sin()
y.sum().backward()
pageweave.empty_host_cache()

config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
tokens = torch.arange(8)[None]
output = pageweave.lean(transformers.LlamaForCausalLM(config))(tokens, labels=tokens)
assert output.logits[:, :-1].argmax(-1).shape == (1, 7)
assert callable(pageweave.unsloth.patch)
assert torch.cuda.get_allocator_backend() == "pageweave"
print(json.dumps(pageweave.stats()))
