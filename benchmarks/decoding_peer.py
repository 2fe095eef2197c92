"""The transformers side of decoding.py: `decoding_peer.py MODEL [GGUF]`, in an interpreter with it.

It first writes the model to GGUF in float16, for llama.cpp. Then each line of JSON has the
arguments of `generate`, and is answered with a line of its results.
"""

import functools
import json
import sys
import time
from typing import Any

try:
    import torch
    import transformers
except ImportError:
    sys.exit()


@functools.cache
def load(dtype: str) -> Any:
    """Returns the model in this dtype."""
    return transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=dtype).eval()


class Clock:
    """A streamer that notes when it is given the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        """Notes the time."""
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Is called after the last step."""


def generate(prompts: list[list[int]], count: int, dtype: str, cache: str) -> dict[str, Any]:
    """Returns the greedy tokens, and the seconds until the first of them and for each later one."""
    model, ids, clock = load(dtype), torch.tensor(prompts), Clock()
    model.generation_config.eos_token_id = None
    with torch.inference_mode():
        started = time.perf_counter()
        tokens = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            cache_implementation=cache,
            streamer=clock,
        )
    first, last = clock.times[1], clock.times[-1]
    seconds = first - started, (last - first) / (count - 1)
    return {"seconds": seconds, "tokens": tokens[:, ids.shape[1] :].tolist()}


def write_gguf(path: str) -> None:
    """Writes a model of the Llama family with no vocabulary, which is enough to time it."""
    import gguf

    model, writer = load("float32"), gguf.GGUFWriter(path, "llama")
    config = model.config
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():  # A tied head comes once, as the embedding.
        stored = weight.detach().half() if weight.ndim == 2 else weight.detach()
        theirs = names.get_name(name, (".weight", ".bias"))
        assert theirs, name
        writer.add_tensor(theirs, stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if len(sys.argv) > 2:
        write_gguf(sys.argv[2])
    versions = f"{transformers.__version__}, with PyTorch {torch.__version__}"
    print(f"{versions} on {torch.get_num_threads()} threads", flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(**json.loads(line))), flush=True)
