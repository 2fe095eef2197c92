"""What each model_name means: a packaged file of keys, and a tokenizer on the Hugging Face hub."""

import dataclasses
import difflib
import re

from maxtext.configs import values
from maxtext.configs.overrides import packaged
from maxtext.configs.values import Setting, Settings
from maxtext.errors import shorten


@dataclasses.dataclass(frozen=True)
class Model:
    """A packaged model."""

    file: str  # In models/, without ".yml". Names that differ only in their tokenizer share one.
    repository: str = ""  # The hub's model of that name, whose tokenizer it takes by default.


MODELS = {
    "demo": Model("demo"),
    "deepseek2-16b": Model("deepseek2-16b", "deepseek-ai/DeepSeek-V2-Lite"),
    "deepseek2-236b": Model("deepseek2-236b", "deepseek-ai/DeepSeek-V2"),
    "deepseek3-671b": Model("deepseek3-671b", "deepseek-ai/DeepSeek-V3"),
    # In MaxText these two differ in how they are sharded and scheduled.
    "deepseek3-671b-2dfsdp": Model("deepseek3-671b", "deepseek-ai/DeepSeek-V3"),
    "deepseek3-671b-batchsplit": Model("deepseek3-671b", "deepseek-ai/DeepSeek-V3"),
    "deepseek3-test": Model("deepseek3-test", "deepseek-ai/DeepSeek-V3"),
    "deepseek3-tiny": Model("deepseek3-tiny", "deepseek-ai/DeepSeek-V3"),
    "kimi-k2-1t": Model("kimi-k2-1t", "moonshotai/Kimi-K2-Instruct"),
    "gemma-2b": Model("gemma-2b", "google/gemma-2b"),
    "gemma-7b": Model("gemma-7b", "google/gemma-7b"),
    "gemma2-2b": Model("gemma2-2b", "google/gemma-2-2b"),
    "gemma2-9b": Model("gemma2-9b", "google/gemma-2-9b"),
    "gemma2-27b": Model("gemma2-27b", "google/gemma-2-27b"),
    "gemma3-4b": Model("gemma3-4b", "google/gemma-3-4b-it"),
    "gemma3-12b": Model("gemma3-12b", "google/gemma-3-12b-it"),
    "gemma3-27b": Model("gemma3-27b", "google/gemma-3-27b-it"),
    "gpt-oss-20b": Model("gpt-oss-20b", "unsloth/gpt-oss-20b-BF16"),
    "gpt-oss-120b": Model("gpt-oss-120b", "unsloth/gpt-oss-120b-BF16"),
    "gpt3-52k": Model("gpt3-52k"),
    "gpt3-6b": Model("gpt3-6b"),
    "gpt3-22b": Model("gpt3-22b"),
    "gpt3-175b": Model("gpt3-175b"),
    "llama2-7b": Model("llama2-7b", "meta-llama/Llama-2-7b-hf"),
    "llama2-13b": Model("llama2-13b", "meta-llama/Llama-2-13b-hf"),
    "llama2-70b": Model("llama2-70b", "meta-llama/Llama-2-70b-hf"),
    "llama3-8b": Model("llama3-8b", "meta-llama/Meta-Llama-3-8B"),
    "llama3-8b-Instruct": Model("llama3-8b", "meta-llama/Meta-Llama-3-8B-Instruct"),
    "llama3-70b": Model("llama3-70b", "meta-llama/Meta-Llama-3-70B"),
    "llama3-70b-Instruct": Model("llama3-70b", "meta-llama/Meta-Llama-3-70B-Instruct"),
    "llama3-405b": Model("llama3-405b", "meta-llama/Llama-3.1-405B"),  # Published only as 3.1.
    "llama3.1-8b": Model("llama3.1-8b", "meta-llama/Llama-3.1-8B"),
    "llama3.1-8b-Instruct": Model("llama3.1-8b", "meta-llama/Llama-3.1-8B-Instruct"),
    "llama3.1-70b": Model("llama3.1-70b", "meta-llama/Llama-3.1-70B"),
    "llama3.1-70b-Instruct": Model("llama3.1-70b", "meta-llama/Llama-3.1-70B-Instruct"),
    "llama3.1-405b": Model("llama3.1-405b", "meta-llama/Llama-3.1-405B"),
    "llama3.1-405b-Instruct": Model("llama3.1-405b", "meta-llama/Llama-3.1-405B-Instruct"),
    # MaxText gives Llama 3.1's rotary embedding only to names that start with "llama3.1".
    "llama3.3-70b": Model("llama3-70b", "meta-llama/Llama-3.3-70B-Instruct"),
    "llama3.3-70b-Instruct": Model("llama3-70b", "meta-llama/Llama-3.3-70B-Instruct"),
    "mistral-7b": Model("mistral-7b", "mistralai/Mistral-7B-v0.1"),
    "mixtral-8x7b": Model("mixtral-8x7b", "mistralai/Mixtral-8x7B-Instruct-v0.1"),
    "mixtral-8x22b": Model("mixtral-8x22b", "mistralai/Mixtral-8x22B-Instruct-v0.1"),
    "qwen2.5-1.5b": Model("qwen2.5-1.5b", "Qwen/Qwen2.5-1.5B-Instruct"),
    "qwen2.5-7b": Model("qwen2.5-7b", "Qwen/Qwen2.5-7B-Instruct"),
    "qwen2.5-14b": Model("qwen2.5-14b", "Qwen/Qwen2.5-14B-Instruct"),
    "qwen3-0.6b": Model("qwen3-0.6b", "Qwen/Qwen3-0.6B"),
    "qwen3-1.7b": Model("qwen3-1.7b", "Qwen/Qwen3-1.7B"),
    "qwen3-1.7b-base": Model("qwen3-1.7b", "Qwen/Qwen3-1.7B-Base"),
    "qwen3-4b": Model("qwen3-4b", "Qwen/Qwen3-4B"),
    "qwen3-4b-base": Model("qwen3-4b", "Qwen/Qwen3-4B-Base"),
    "qwen3-4b-thinking-2507": Model("qwen3-4b-thinking-2507", "Qwen/Qwen3-4B-Thinking-2507"),
    "qwen3-8b": Model("qwen3-8b", "Qwen/Qwen3-8B"),
    "qwen3-8b-base": Model("qwen3-8b", "Qwen/Qwen3-8B-Base"),
    "qwen3-14b": Model("qwen3-14b", "Qwen/Qwen3-14B"),
    "qwen3-14b-base": Model("qwen3-14b", "Qwen/Qwen3-14B-Base"),
    "qwen3-32b": Model("qwen3-32b", "Qwen/Qwen3-32B"),
    "qwen3-30b-a3b": Model("qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B-Thinking-2507"),
    "qwen3-30b-a3b-base": Model("qwen3-30b-a3b-base", "Qwen/Qwen3-30B-A3B-Base"),
    "qwen3-235b-a22b": Model("qwen3-235b-a22b", "Qwen/Qwen3-235B-A22B-Thinking-2507"),
    "qwen3-480b-a35b": Model("qwen3-480b-a35b", "Qwen/Qwen3-Coder-480B-A35B-Instruct"),
    "qwen3-next-80b-a3b": Model("qwen3-next-80b-a3b", "Qwen/Qwen3-Next-80B-A3B-Instruct"),
    # Their text models, which MaxText runs with use_multimodal=False.
    "qwen3-vl-30b-a3b": Model("qwen3-vl-30b-a3b", "Qwen/Qwen3-VL-30B-A3B-Instruct"),
    "qwen3-omni-30b-a3b": Model("qwen3-omni-30b-a3b", "Qwen/Qwen3-Omni-30B-A3B-Instruct"),
    "qwen3.5-35b-a3b": Model("qwen3.5-35b-a3b", "Qwen/Qwen3.5-35B-A3B"),
    "qwen3.5-397b-a17b": Model("qwen3.5-397b-a17b", "Qwen/Qwen3.5-397B-A17B"),
}
# MaxText's other models, by a pattern for the start of their names. The first match counts.
_LACKING = {
    "gemma4": "a Gemma 4 model",
    "olmo": "an OLMo model",
    "qwen3-(vl|omni)": "a multimodal model",
    r"deepseek(3\.2|4|-custom)": "a DeepSeek with sparse attention",
    "llama4": "a Llama 4 model",
    "envy|qwen3-custom": "an experimental model",
}


def model_file(given: Settings) -> Settings:
    """Returns the keys of the packaged file that model_name names."""
    setting = given.get("model_name", Setting("default"))
    if setting.value == "default" or values.is_null(setting.value):
        return {}
    if not (model := MODELS.get(str(setting.value))):
        raise setting.error(f"model_name={shorten(setting.value)} {_why_not(str(setting.value))}")
    return packaged(f"models/{model.file}.yml")


def packaged_value(name: str, key: str) -> str:
    """Returns what the file of a model_name sets a key to; "" if it does not, or there is none."""
    keys = packaged(f"models/{MODELS[name].file}.yml") if name in MODELS else {}
    return str(keys[key].value) if key in keys else ""


def _why_not(name: str) -> str:
    """Returns the rest of the message for a name that is not packaged."""
    name = name[:100].lower()
    for pattern, kind in _LACKING.items():
        if re.match(pattern, name):
            return f"is {kind}, which MaxText has and this trainer does not; see docs/models.md"
    spellings = {known.lower(): known for known in MODELS}
    nearest = difflib.get_close_matches(name.rpartition("/")[2], spellings, n=3, cutoff=0.5)
    names = ", ".join(spellings[near] for near in nearest)
    advice = f"the nearest are {names}" if names else "docs/models.md lists those that are"
    return (
        f"is not packaged; {advice}. For another model, give its architecture's keys, or "
        "load_parameters_path=<its name on the hub>"
    )
