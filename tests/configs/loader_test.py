import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from maxtext.configs import loader, values
from maxtext.configs.overrides import PACKAGED, without_token
from maxtext.configs.schema import Config
from maxtext.configs.teacher import teacher_config
from maxtext.errors import UserError
from tests.reference_cases import REFERENCE

THEIRS = {
    key: json.loads(value)
    for key, value in (line.split("\t") for line in (REFERENCE / "keys_base.tsv").open())
}
DIFFERENT_ON_PURPOSE = {"dtype", "grain_num_threads", "hardware", "remat_policy", "use_truncation"}
DIFFERENT_ON_PURPOSE |= {key for key in THEIRS if key.startswith("sa_block_")}


def load(*arguments, **environment):
    return loader.load(list(map(str, arguments)), environment).config


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_defaults_are_maxtexts():
    ours = loader.defaults().model_dump()
    assert {key for key in ours.keys() & THEIRS if ours[key] != THEIRS[key]} == DIFFERENT_ON_PURPOSE
    assert yaml.safe_load((PACKAGED / "base.yml").read_text()) == ours


def test_a_copy_of_maxtexts_base_loads_and_yields_to_the_model_file(tmp_path):
    copy = write(tmp_path / "base.yml", yaml.safe_dump(THEIRS | {"base_num_decoder_layers": 2}))
    loaded = loader.load([str(copy), "model_name=llama3.1-8b"], {})
    config = loaded.config
    assert (config.base_emb_dim, config.base_num_decoder_layers) == (4096, 2)
    assert (config.rope_type, config.hardware, config.use_truncation) == ("llama3.1", "", True)
    assert (loaded.unused, config.sa_block_q) == ([], 0)  # The user changed none of those.


def test_a_copy_of_an_older_and_shorter_base_yields_too(tmp_path):
    older = dict(list(yaml.safe_load((PACKAGED / "base.yml").read_text()).items())[:110])
    assert "base_emb_dim" in older
    assert (
        load(write(tmp_path / "a.yml", yaml.safe_dump(older)), "model_name=gpt3-52k").head_dim == 8
    )


def test_each_of_maxtexts_keys_is_accepted_at_its_default_as_an_argument():
    spelled = {k: v if isinstance(v, str) else json.dumps(v) for k, v in THEIRS.items()}
    config = load(*(f"{key}={value}" for key, value in spelled.items() if key != "base_config"))
    assert {x.partition("=")[0] for x in loader.changed_keys(config)} == DIFFERENT_ON_PURPOSE


def test_what_a_student_and_its_teacher_each_get(tmp_path):
    path = write(tmp_path / "a.yml", "dtype: float32\nteacher_overrides:\n  model_name: gpt3-52k\n")
    shared = "vocab_size=512", "load_parameters_path=/mine", "teacher_overrides.hf_access_token=t"
    student = load(path, *shared, "head_dim=4", "student_overrides={head_dim: 16}")
    teacher = teacher_config(student)
    assert (student.decoder_block, student.head_dim, student.vocab_size) == ("llama2", 16, 512)
    assert (teacher.decoder_block, teacher.head_dim, teacher.vocab_size) == ("gpt3", 4, 512)
    assert (teacher.dtype, teacher.load_parameters_path) == ("float32", "")
    assert teacher.hf_access_token == "t"
    assert "hf_access_token" not in str(student.public())
    assert without_token([*shared, "a={hf_access_token: t, b: 1}"])[2:] == ["a={ b: 1}"]


def test_precedence(tmp_path):
    write(
        tmp_path / "a.yml",
        "base_config: base.yml\nsteps: 1\nlog_period: 1\nhead_dim: 2\nadam_b1: 0.1",
    )
    mine = write(
        tmp_path / "b.yml", "base_config: a.yml\nmodel_name: gpt3-52k\nsteps: 2\nlog_period: 2"
    )
    config = load(mine, "steps=3", "steps=4", M_ADAM_B1="0.5")
    assert (config.steps, config.log_period, config.adam_b1) == (4, 2, 0.5)
    assert (config.head_dim, config.base_emb_dim, config.adam_b2) == (2, 16, 0.95)


def test_maxtexts_paths_find_the_packaged_files():
    assert load("src/maxtext/configs/base.yml") == loader.defaults()
    assert load("src/maxtext/configs/models/gpt3-52k.yml").decoder_block == "gpt3"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(encoding, tmp_path):
    text = "learning_rate: 1e-5\r\nsteps: 1e3\r\npacking: False\r\nrun_name: 010\r\nprofiler:\r\n"
    text += "remat_policy: none\r\nrope_max_timescale: 500_000\r\nlora:\r\n  enable_lora: false"
    config = load(write(tmp_path / "my.yml", text.encode(encoding)))
    assert (config.learning_rate, config.steps, config.packing) == (1e-5, 1000, False)
    assert (config.run_name, config.profiler, config.remat_policy) == ("010", "", "none")
    assert config.rope_max_timescale == 500_000


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("profiler=", ""),
        ("profiler=''", ""),
        ("quantization=None", ""),
        ("max_num_checkpoints_to_keep=none", None),
        ("train_files=[a]=b: #c", "[a]=b: #c"),
        ("train_data_columns=body", ["body"]),
        ("mlp_activations=['gelu', linear]", ["gelu", "linear"]),
    ],
)
def test_arguments(argument, value):
    assert getattr(load(argument), argument.partition("=")[0]) == value


def test_what_is_switched_off_or_at_one_is_accepted():
    off = (
        "enable_gcp_goodput_metrics=False",
        "vertex_tensorboard_region=",
        "ici_sequence_parallelism=1",
    )
    assert load(*off, "ici_tensor_transpose_parallelism=1") == loader.defaults()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nstpes: 2", "my.yml, line 2: unknown key 'stpes'; did you mean steps?"),
        (
            "\nsteps: many",
            "my.yml, line 2: steps='many' is not accepted: it must be a valid integer",
        ),
        ("learning_rate: .nan", "learning_rate='.nan' is not accepted"),
        ("steps: [1", "not valid YAML"),
        ("- steps", "must hold lines of `key: value`"),
        ("ici_sequence_parallelism: 2", "ici_sequence_parallelism='2' is a MaxText option"),
        ("lora: {lora_tile_size: 0}", "lora.lora_tile_size='0' is not accepted"),
        ("model_name: ../base", "is not packaged"),
        ("base_config: gone.yml", "its base_config, gone.yml"),
        ("base_config: other.yml", "in a circle"),
        ("run_name: !!python/object/apply:os.getpid []", "tag"),
        ("run_name: ${oc.env:USER}", "is not expanded"),
        ("steps: " + "[" * 17 + "]" * 17, "may nest 16 deep"),
        ("steps: " + "[" * 100_000, "nest"),
        ("steps: &a [*a]", "may nest 16 deep"),
        ("steps: &a {b: *a}", "may nest 16 deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "100,000",
        ),
        ("#" * 2**21, "too large"),
        (b"run_name: caf\xe9", "not valid YAML"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    write(tmp_path / "other.yml", "base_config: my.yml")
    with pytest.raises(UserError) as error:
        load(write(tmp_path / "my.yml", text))
    assert message in str(error.value)


def test_a_key_cannot_come_from_both_an_argument_and_a_variable():
    with pytest.raises(UserError, match="both as an argument and as M_STEPS"):
        load("steps=1", M_STEPS="2")


def test_a_token_after_a_stray_space_is_not_echoed():
    with pytest.raises(UserError) as error:
        load("hf_access_token=", "hf_secret")
    assert "hf_secret" not in str(error.value)


@given(
    st.sampled_from([*Config.model_fields, "mesh_axes"]),
    st.text("[]{}:,'\"&*!-e1. an\n", max_size=8),
)
def test_any_value_is_taken_or_refused_cleanly(key, text):
    try:
        assert isinstance(load(f"{key}={text}"), Config)
    except UserError as error:
        assert str(error)


@given(st.binary(max_size=30))
def test_any_file_is_parsed_or_refused_cleanly(content):
    try:
        assert isinstance(values.parse_file(content, "f.yml"), dict)
    except UserError as error:
        assert "f.yml" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 10\nsteps: 20", "line 2: 'steps' has another value in line 1"),
        ("lora: {lora_rank: 2}\nlora.lora_rank: 4", "'lora.lora_rank' has another value"),
        ("adamw_mask: [{a: 1, a: 2}]", "'a' has two values"),
        ("<<: steps", "<< takes a map"),
        ("&a {<<: *a}", "may nest 16 deep"),
        (f"run_name: &a {'x' * 10**5}\nadamw_mask: [{'*a,' * 9000}]", "An alias counts each time"),
        (f"? &a {'x' * 10**5}\n: {{{'b: 1,' * 9000}}}", "An alias counts each time"),
    ],
    ids=range(7),
)
def test_repeated_keys_and_runaway_aliases_are_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path / "a.yml", text))


def test_merge_keys_mean_what_they_do_to_pyyaml():
    text = """
        a: &a {x: one, y: one}
        b: &b {<<: *a, y: two, z: two}
        c: {w: three, <<: [*b, {x: four, v: four}], z: three, w: three}
    """
    expected = {
        f"{k}.{key}": x for k, map_ in yaml.safe_load(text).items() for key, x in map_.items()
    }
    assert {k: s.value for k, s in values.parse_file(text.encode(), "a.yml").items()} == expected


@pytest.mark.parametrize("value", ["1e9", "1e30"])
@pytest.mark.parametrize(
    "key",
    [
        *("max_target_length", "per_device_batch_size", "eval_per_device_batch_size"),
        *("gradient_accumulation_steps", "global_batch_size", "vocab_size", "base_emb_dim"),
        *("base_mlp_dim", "base_num_decoder_layers", "base_num_query_heads", "base_num_kv_heads"),
        *("head_dim", "global_parameter_scale", "trainable_position_size", "lora.lora_rank"),
        *("ici_fsdp_parallelism", "dcn_data_parallelism", "num_slices"),
    ],
)
def test_an_absurd_size_is_refused_by_its_key(key, value):
    with pytest.raises(UserError, match=f"^{key}='{value}' is not accepted"):
        load(f"{key}={value}")


def test_a_run_without_a_name_takes_the_jobsets():
    def name(*arguments, resumes=True):
        return loader.load(arguments, {"JOBSET_NAME": "set"}, resumes=resumes).config.run_name

    assert (name(), name("run_name="), name("run_name=mine")) == ("set", "set", "mine")
    assert name(resumes=False) == ""
