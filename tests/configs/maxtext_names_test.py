"""MaxText's names for models, config files and fine-tuning data."""

import json
import re

import pytest

from maxtext.configs import data_keys, loader, rules
from maxtext.configs.model_names import MODELS
from maxtext.configs.overrides import PACKAGED
from maxtext.errors import UserError
from maxtext.jobs.builders.model import model_config
from maxtext.models.model import Model
from tests import helpers

# The totals that the Hugging Face hub gives for each model's safetensors files, less what is no
# parameter: a stored copy of a tied head, and Llama 2's 64 rotary frequencies a layer.
PUBLISHED = {
    "deepseek2-16b": 15_706_484_224,
    "deepseek2-236b": 235_741_434_880,
    "deepseek3-671b": 671_026_419_200,
    "kimi-k2-1t": 1_026_408_232_448,
    # MaxText's vocabulary has 128 rows more in Gemma 1 and 2, and 64 fewer in Gemma 3's text model.
    "gemma-2b": 2_506_172_416 + 128 * 2048,
    "gemma-7b": 8_537_680_896 + 128 * 3072,
    "gemma2-2b": 2_614_341_888 + 128 * 2304,
    "gemma2-9b": 9_241_705_984 + 128 * 3584,
    "gemma2-27b": 27_227_128_320 + 128 * 4608,
    "gemma3-4b": 3_880_263_168 - 64 * 2560,
    "gemma3-12b": 11_766_034_176 - 64 * 3840,
    "gemma3-27b": 27_009_346_304 - 64 * 5376,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3-405b": 405_853_388_800,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "llama3.3-70b": 70_553_706_496,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "mixtral-8x22b": 140_630_071_296,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-14b": 14_770_033_664,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "qwen3-480b-a35b": 480_154_875_392,
    # The text models. Omni's has 128 more rows in its embedding and in its head.
    "qwen3-vl-30b-a3b": 30_532_122_624,
    "qwen3-omni-30b-a3b": 30_532_122_624 + 2 * 128 * 2048,
    # As transformers counts these text models, without the layer that predicts a further token.
    "qwen3-next-80b-a3b": 79_674_391_296,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3.5-397b-a17b": 396_346_350_336,
}
UNPUBLISHED = "gpt3", "demo", "deepseek3-test", "deepseek3-tiny"


def load(*arguments, **options):
    return loader.load(list(map(str, arguments)), {}, **options).config


def model(*arguments):
    return Model(model_config(load(*arguments)))


def attention(*arguments):
    return model_config(load(*arguments)).decoder.groups[0].cycle[0].mixer


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith(UNPUBLISHED)])
def test_a_model_has_its_published_parameter_count(name):
    size = re.sub("-(Instruct|base|thinking-2507|2dfsdp|batchsplit)$", "", name)
    assert model(f"model_name={name}").parameter_count == PUBLISHED[size]


@pytest.mark.parametrize(
    ("name", "layers", "width", "rows", "billions"),
    [
        ("gpt3-6b", 48, 3072, 32768, 6),
        ("gpt3-22b", 48, 6144, 32768, 22),
        ("gpt3-175b", 96, 12288, 50304, 175),
    ],
)
def test_a_gpt3_has_the_count_in_its_name(name, layers, width, rows, billions):
    """No weights are published. A layer has 12 E^2 in matrices, and 13 E in biases and norms."""
    count = model(f"model_name={name}").parameter_count
    assert count == layers * (12 * width**2 + 13 * width) + (rows + 16384 + 2) * width
    assert round(count / 1e9) == billions


@pytest.mark.parametrize(
    "name", [x for x in MODELS if re.match("llama|mi[sx]tral|qwen(?!3.5|3-next)", x)]
)
def test_attention_follows_the_name_as_in_maxtext(name):
    found = attention(f"model_name={name}")
    is_new_rope = name.startswith("llama3.1")
    assert (found.rope.interleaved, bool(found.rope.scaling)) == (is_new_rope, is_new_rope)
    assert found.folded_scale == name.startswith(("llama", "mistral", "mixtral"))
    assert (found.qkv_bias, found.out_bias) == (name.startswith("qwen2"), False)
    assert bool(found.qk_norm) == name.startswith("qwen3")


def test_every_file_has_a_name_and_no_rule_refuses_it():
    files = {path.stem for path in PACKAGED.glob("models/*.yml")}
    assert files == {model.file for model in MODELS.values()}
    for name in MODELS:
        assert not rules.obstacles(load(f"model_name={name}", "run_name=a", "dataset_path=b"))


def test_hugging_face_weights_keep_their_conventions_under_a_name(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192}
    settings = {
        **{"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 80},
        **{"hidden_size": 8192, "intermediate_size": 28672, "rope_theta": 500000.0},
        **{"num_attention_heads": 64, "num_key_value_heads": 8},
        "rope_scaling": scaling,
    }
    (tmp_path / "config.json").write_text(json.dumps(settings))
    weights = f"load_parameters_path={tmp_path}"
    for name in "llama3.3-70b", "llama3.1-70b-Instruct":
        assert attention(weights, f"model_name={name}") == attention(weights)
    with pytest.raises(UserError, match="would misread"):
        load(weights, "model_name=llama3-8b")


def test_the_data_in_a_model_file_draws_no_warning():
    config = load("model_name=gpt3-175b", "dataset_type=synthetic")
    assert (config.dataset_path, config.target_eval_loss) == ("gs://mlperf-llm-public2", 2.69)
    assert not data_keys.unread_keys(config, "train")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("llama3.1-8b-instruct", "the nearest are llama3.1-8b-Instruct,"),
        ("Qwen/Qwen3-8B", "the nearest are qwen3-8b,"),
        ("zzz", "docs/models.md lists those that are"),
        ("gemma4-26b", "is a Gemma 4 model, which MaxText has and this trainer does not"),
        ("qwen3-vl-4b", "is a multimodal model"),
    ],
)
def test_a_name_that_is_not_packaged_gets_a_short_message(name, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        load(f"model_name={name}")
    assert len(str(error.value)) < 250


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/deps/src/maxtext/configs/base.yml", "base.yml"),
        ("/opt/maxtext/MaxText/configs/sft.yml", "post_train/sft.yml"),
        ("src/MaxText/configs/distillation.yml", "post_train/distillation.yml"),
        ("MaxText/configs/tpu_smoke_test.yml", "tpu/tpu_smoke_test.yml"),
        ("src/maxtext/configs/gpu/gpu_smoke_test.yml", "gpu/gpu_smoke_test.yml"),
        ("MaxText/configs/models/gpu/llama2_70b.yml", "gpu/models/llama2_70b.yml"),
    ],
)
def test_a_path_of_maxtexts_is_the_packaged_file(path, name):
    assert load(path) == load(PACKAGED / name)


def test_a_file_that_exists_wins_over_the_packaged_one(tmp_path):
    (path := tmp_path / "maxtext/configs/sft.yml").parent.mkdir(parents=True)
    path.write_text("steps: 7")
    assert (load(path).steps, load(path).use_sft) == (7, False)


@pytest.mark.parametrize(
    "name", ["llama2_7b", "llama2_70b", "llama3_8b", "llama3_70b", "llama3.1_405b", "mixtral_8x7b"]
)
def test_a_gpu_file_times_its_model(name):
    config = load(f"src/maxtext/configs/gpu/models/{name}.yml")
    assert config.model_name == name.replace("_", "-")
    assert (config.hardware, config.dataset_type) == ("gpu", "synthetic")
    assert not rules.obstacles(config)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("MaxText/configs/post_train/rl_mt_jt.yml", "MaxText's file for reinforcement learning"),
        ("maxtext/configs/post_train/sft-vision-chartqa.yml", "for training on images"),
        ("maxtext/configs/inference/vllm.yml", "for serving a model"),
        ("maxtext/configs/other.yml", "only some of MaxText's files are packaged"),
        ("mine/configs/base.yml", "give a .yml file first"),
    ],
)
def test_a_file_that_is_not_packaged_is_refused(path, message):
    with pytest.raises(UserError, match=message):
        load(path)


ULTRACHAT = "HuggingFaceH4/ultrachat_200k"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", (ULTRACHAT, "train_sft", "test_sft")),
        ("hf_eval_split=test_gen", (ULTRACHAT, "train_sft", "test_gen")),
        (f"hf_path={ULTRACHAT}", (ULTRACHAT, "train_sft", "test_sft")),
        (f"hf_path={ULTRACHAT} train_split=train_gen", (ULTRACHAT, "train_gen", "")),
        ("train_split=train_gen eval_interval=5", (ULTRACHAT, "train_gen", "test_sft")),
        (f"hf_path={ULTRACHAT} hf_train_files=data/a*", (ULTRACHAT, "train", "")),
        ("hf_path=us/chats", ("us/chats", "train", "")),
        ("hf_path=json hf_train_files=a.jsonl", ("json", "train", "")),
        ("train_files=a.jsonl", ("", "train", "")),
        ("dataset_type=files", ("", "train", "")),
    ],
)
def test_fine_tuning_has_default_data_only_where_none_is_named(keys, expected):
    for c in (
        load(*keys.split(), beneath="post_train/sft.yml"),
        load("src/maxtext/configs/post_train/sft.yml", *keys.split(), beneath="post_train/sft.yml"),
    ):
        assert (c.hf_path, c.train_split, c.hf_eval_split) == expected


def test_the_native_trainers_module_is_sft():
    module = "maxtext.trainers.post_train.sft.train_sft_native"
    assert "maxtext sft" in helpers.finish(helpers.start("--help", module=module)).succeeded().out
