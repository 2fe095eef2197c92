"""The PyTorch side of the benchmarks. It runs in any interpreter that has PyTorch.

A line of JSON sets a case up; a line of `null` runs it once and prints its seconds.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

try:
    import torch

    if sys.argv[1] != "attention":
        import transformers
    if sys.argv[1] == "fine_tuning":
        import peft
except ImportError:
    sys.exit()


def attention(
    shapes: list[list[int]], mask: list[int] | None, soft_cap: float, window: int
) -> Callable[[], object]:
    """Returns a function that runs both passes of attention. No mask means causal."""
    q, k, v, d_out = (
        torch.randn(batch, heads, length, size, requires_grad=True)
        for batch, length, heads, size in shapes
    )
    index = torch.arange(q.shape[2])
    visible = index <= index[:, None]
    if mask:
        visible &= index[:, None] < torch.tensor(mask)
    if window:
        depths = visible.sum(1)
        visible &= depths[:, None] - depths < window
    group, is_causal = q.shape[1] // k.shape[1], not mask and not window

    def fused() -> Any:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, None if is_causal else visible, is_causal=is_causal, enable_gqa=group > 1
        )

    def capped() -> Any:
        """PyTorch's fused attention takes no cap, so this is the dense formula."""
        dots = q * (q.shape[3] ** -0.5 / soft_cap) @ k.repeat_interleave(group, 1).mT
        scores = (soft_cap * dots.tanh()).masked_fill(~visible, -torch.inf)
        return scores.softmax(-1) @ v.repeat_interleave(group, 1)

    return lambda: torch.autograd.grad(capped() if soft_cap else fused(), (q, k, v), d_out)


def train_step(
    rows: int, length: int, width: int, mlp: int, layers: int, heads: int, vocab: int, dtype: str
) -> Callable[[], object]:
    """Returns a function that makes one training step of transformers' Llama."""
    config = transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=length,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return _step(transformers.LlamaForCausalLM(config), torch.randint(vocab, (rows, length)), dtype)


def mixture(
    rows: int,
    length: int,
    width: int,
    mlp: int,
    layers: int,
    heads: int,
    vocab: int,
    experts: int,
    chosen: int,
    dtype: str,
    implementation: str,
) -> Callable[[], object]:
    """Returns a function that makes one training step of transformers' Mixtral."""
    config = transformers.MixtralConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        num_local_experts=experts,
        num_experts_per_tok=chosen,
        max_position_embeddings=length,
        use_cache=False,
        attn_implementation="sdpa",
        experts_implementation=implementation,
    )
    model = transformers.MixtralForCausalLM(config)
    return _step(model, torch.randint(vocab, (rows, length)), dtype)


def delta_net(length: int, heads: int, size: int, width: int) -> Callable[[], object]:
    """Returns a function that runs both passes of the layer; or with no width, of its rule."""
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    transformers.utils.logging.set_verbosity_error()
    if width:
        sizes = {"linear_key_head_dim": size, "linear_value_head_dim": size}
        sizes |= {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
        layer = qwen.Qwen3NextGatedDeltaNet(qwen.Qwen3NextConfig(hidden_size=width, **sizes), 0)
        x, d_y = torch.randn(1, length, width, requires_grad=True), torch.randn(1, length, width)
        return lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), d_y)
    q, k, v, d_out = torch.nn.functional.normalize(torch.randn(4, 1, length, heads, size), dim=-1)
    decays, rates = torch.rand(2, 1, length, heads)
    operands = [x.requires_grad_() for x in (q, k, v, -0.1 * decays, rates)]
    rule = qwen.torch_chunk_gated_delta_rule
    return lambda: torch.autograd.grad(rule(*operands)[0], operands, d_out)


def fine_tuning(
    model: str, rows: int, length: int, rank: int, dtype: str, compiled: bool
) -> Callable[[], object]:
    """Returns a function that makes one training step of a stored model, or of LoRA on it."""
    transformers.utils.logging.disable_progress_bar()
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="sdpa", use_cache=False
    )
    tokens = torch.randint(network.config.vocab_size, (rows, length))
    if compiled:
        for layer in network.model.layers:
            layer.compile()
    if rank:
        network = peft.get_peft_model(network, peft.LoraConfig(r=rank, target_modules="all-linear"))
    return _step(network, tokens, dtype)


def _step(model: Any, tokens: Any, dtype: str) -> Callable[[], object]:
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-5, (0.9, 0.95), fused=True)

    def run() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run


if __name__ == "__main__":
    cases: dict[str, Callable[..., Callable[[], object]]] = {
        "attention": attention,
        "train_step": train_step,
        "mixture": mixture,
        "delta_net": delta_net,
        "fine_tuning": fine_tuning,
    }
    print(f"{torch.__version__}, {torch.get_num_threads()} threads", flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        if request := json.loads(line):
            run = cases[sys.argv[1]](**request)
        else:
            run()
        print(time.perf_counter() - started, flush=True)
