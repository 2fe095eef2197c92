"""A checkpoint holds its tokenizer and chat template, and works once the originals are gone."""

import json
import shutil

import pytest
import tokenizers

from tests import corpora, helpers
from tests import huggingface as hf

JOB = "checkpoint_period=1", "learning_rate_schedule_steps=4", "num_epoch=9"
OTHER_TEMPLATE = hf.SHORT.replace(":", "=")


def write_tokenizer(folder, seed=0):
    model = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\W"), "isolated")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=60 + seed, special_tokens=["?", "</s>"], initial_alphabet=list("u:=")
    )
    model.train_from_iterator(corpora.texts(50, seed=seed), trainer)
    folder.mkdir(exist_ok=True)
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')


def keys(*extra):
    """Relative paths, which must not pass for names on the hub once they lead nowhere."""
    files = "tokenizer_type=huggingface", "tokenizer_path=tok", "chat_template_path=chat.jinja"
    return *JOB, "dataset_type=files", "train_files=rows.jsonl", *files, *extra


def sft(run, *arguments, without=()):
    kept = [word for word in run.arguments(*arguments) if not word.startswith(without)]
    return helpers.maxtext("sft", *kept)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def unbroken(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        write_originals(home)
        texts = corpora.texts(40, longest=4)
        hf.write_rows(home / "rows.jsonl", [{"messages": hf.turns("a cat", x)} for x in texts])
        sft(run := helpers.Run(home, "unbroken"), *keys()).succeeded()
    return run


def write_originals(home):
    write_tokenizer(home / "tok")
    (home / "chat.jinja").write_text(hf.SHORT)


def delete(home):
    shutil.rmtree(home / "tok")
    (home / "chat.jinja").unlink()


def change(home):
    write_tokenizer(home / "tok", seed=1)
    (home / "chat.jinja").write_text(OTHER_TEMPLATE)


def spoil(home):
    (home / "tok/tokenizer.json").write_text("{")


@pytest.fixture
def stopped(unbroken, home, tmp_path, monkeypatch):
    """A run that has saved steps 0 and 1, with the original files in place."""
    monkeypatch.chdir(home)
    write_originals(home)
    run = helpers.Run(tmp_path)
    for step in 0, 1:
        shutil.copytree(unbroken.items(step).parent, run.items(step).parent)
    return run


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        (delete, "not there any more"),
        helpers.slow(change, "keeps that copy"),
        helpers.slow(spoil, "is not a huggingface"),
    ],
)
def test_a_run_resumes_twice_whatever_becomes_of_the_originals(
    fate, message, stopped, unbroken, home
):
    fate(home)
    for steps in 3, 4:
        log = sft(stopped, *keys(f"steps={steps}", "max_num_checkpoints_to_keep=1")).succeeded().log
        assert message in log
        assert "_path was" not in log
    assert stopped.values() == unbroken.values()[2:]
    copies = (helpers.content(run.items(3).parent / "tokenizer") for run in (stopped, unbroken))
    first, second = ({k: x for k, x in copy.items() if k.suffix != ".txt"} for copy in copies)
    assert first == second


@pytest.mark.slow
def test_a_run_resumes_without_the_keys_of_its_tokenizer(stopped, unbroken, home):
    delete(home)
    sft(stopped, *keys(), without=("tokenizer_", "chat_template")).succeeded()
    assert stopped.values() == unbroken.values()[2:]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["beside the tokenizer", "in chat_template_path"])
def test_named_templates_are_all_kept(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_originals(tmp_path)
    for_tools, file = (
        "{{ tools[0].name }}" + OTHER_TEMPLATE,
        "additional_chat_templates/tool_use.jinja",
    )
    if place == "beside the tokenizer":
        (tmp_path / "tok" / file).parent.mkdir()
        (tmp_path / "tok" / file).write_text(for_tools)
        (tmp_path / "tok/chat_template.jinja").write_text(hf.SHORT)
    else:
        named = {"default": hf.SHORT, "tool_use": for_tools}
        (tmp_path / "chat.jinja").write_text(json.dumps({"chat_template": named}))
    rows = [{"messages": hf.turns("a cat", x)} for x in corpora.texts(40, longest=4)]
    with_tools = [row | {"tools": [{"name": "cat"}]} for row in rows]
    hf.write_rows(tmp_path / "rows.jsonl", rows + with_tools)
    unused = ("chat_template",) if place == "beside the tokenizer" else ()
    whole, broken = helpers.Run(tmp_path, "whole"), helpers.Run(tmp_path, "broken")
    sft(whole, *keys(), without=unused).succeeded()
    shutil.copytree(whole.items(1).parent, broken.items(1).parent)
    delete(tmp_path)
    sft(broken, *keys(), without=unused).succeeded()
    assert broken.values() == whole.values()[2:]
    exported = hf.export(broken.items(3), tmp_path / "model")
    assert (exported / "chat_template.jinja").read_text() == hf.SHORT
    assert (exported / file).read_text() == for_tools


@pytest.mark.slow
def test_restart_data_takes_a_changed_template(stopped, home):
    (home / "chat.jinja").write_text(OTHER_TEMPLATE)
    log = sft(stopped, *keys("restart_data=True")).succeeded().log
    assert "The new files are used" in log
    assert "the data starts from its first row" in log
    stored = stopped.items(3).parent / "tokenizer/given_chat_template.jinja"
    assert stored.read_text() == OTHER_TEMPLATE


def test_a_damaged_copy_is_refused_and_set_aside(stopped, unbroken):
    stored = stopped.items(1).parent / "tokenizer/given_chat_template.jinja"
    stored.write_text(OTHER_TEMPLATE)
    result = helpers.maxtext("generate", f"load_parameters_path={stopped.items(1)}")
    assert f"{stored} is missing or damaged" in result.refusal()
    assert "The checkpoint of step 1 cannot be used" in sft(stopped, *keys()).succeeded().log
    assert stopped.values() == unbroken.values()[1:]


def test_every_command_gives_the_same_without_the_originals(stopped, home, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "the cat sat"}')
    weights = f"load_parameters_path={stopped.items(1)}", "dtype=float32"

    def results(name, *named):
        asking = "use_chat_template=True", "prompt=a cat", "max_new_tokens=4"
        text = helpers.maxtext("generate", *weights, *named, *asking).succeeded().out
        files = f"input_file={tmp_path}/in.jsonl", f"output_file={tmp_path}/{name}/scores.jsonl"
        helpers.maxtext("score", *weights, *named, *files).succeeded()
        hf.export(stopped.items(1), tmp_path / name / "model", *named)
        return text, helpers.content(tmp_path / name)

    named = [key for key in keys() if key.startswith(("tokenizer_", "chat_template"))]
    before = results("before", *named)
    change(home)
    assert results("changed") == before
    delete(home)
    assert results("deleted", *named) == before


def test_a_key_that_names_changed_files_is_obeyed_outside_a_resumed_run(stopped, home, tmp_path):
    (home / "chat.jinja").write_text(OTHER_TEMPLATE)
    arguments = f"load_parameters_path={stopped.items(1)}", f"output_dir={tmp_path}/model"
    log = helpers.maxtext("export", *arguments, "chat_template_path=chat.jinja").succeeded().log
    assert "The new files are used" in log
    assert (tmp_path / "model/chat_template.jinja").read_text() == OTHER_TEMPLATE


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True], ids=["a checkpoint", "a Hugging Face folder"])
def test_a_new_run_outlives_the_weights_that_it_started_from(exported, stopped, home, tmp_path):
    delete(home)
    source = hf.export(stopped.items(1), home / "model") if exported else stopped.items(1)
    arguments = keys(f"load_parameters_path={'model' if exported else source}")
    brought = "tokenizer_", "chat_template", "base_emb", "base_mlp", "base_num", "head_dim", "vocab"
    whole, broken = helpers.Run(tmp_path, "whole"), helpers.Run(tmp_path, "broken")
    sft(whole, *arguments, without=brought).succeeded()
    shutil.copytree(whole.items(1).parent, broken.items(1).parent)
    shutil.rmtree(source if exported else stopped.folder)
    sft(broken, *arguments, without=brought).succeeded()
    assert broken.values() == whole.values()[2:]


@pytest.mark.slow
def test_a_student_needs_only_the_folder_of_its_teachers_logits(stopped, home, tmp_path):
    delete(home)
    student, logits = helpers.Run(tmp_path, "student"), f"offline_data_dir={tmp_path}/logits"
    data = (
        "dataset_type=files",
        f"train_files={corpora.write(tmp_path / 'a.jsonl', corpora.texts(50))}",
    )
    arguments = [x for x in student.arguments(*data, logits) if not x.startswith("tokenizer_")]
    teacher = f"teacher_overrides.load_parameters_path={stopped.items(1)}"
    helpers.maxtext("teacher-logits", *arguments, teacher, "top_k=4").succeeded()
    shutil.rmtree(stopped.folder)
    helpers.maxtext("distill", *arguments).succeeded()
    copy = student.items(3).parent / "tokenizer/tokenizer.json"
    assert json.loads(copy.read_text())["added_tokens"][1]["content"] == "</s>"


@pytest.mark.slow
def test_two_processes_resume_from_the_copy_and_write_it_again(stopped, unbroken, home):
    delete(home)
    arguments = stopped.arguments(*keys("per_device_batch_size=4"))
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "sft", *arguments)):
        result.succeeded()
    assert stopped.values() == pytest.approx(unbroken.values()[2:], rel=2e-5)
    assert "Resuming from" in sft(stopped, *keys("steps=5")).succeeded().log
    assert not (stopped.folder / "set_aside").exists()
