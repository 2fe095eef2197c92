"""train_tokenizer: a tokenizer of the training text, made once and kept with the run."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from maxtext.configs import loader
from maxtext.data.readers.documents import Reading
from maxtext.data.sources import from_patterns
from maxtext.data.text import bpe
from maxtext.jobs import trained_tokenizer
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup
from maxtext.runtime.cluster import Place
from tests import corpora, helpers

TEXTS = corpora.texts(200)


@pytest.fixture
def keys(tmp_path):
    path = corpora.write(tmp_path / "a.jsonl", TEXTS)
    places = f"train_files={path}", f"data_cache_dir={tmp_path}/cache"
    return "dataset_type=files", *places, "train_tokenizer=True", "vocab_size=320"


@pytest.fixture
def trainings(monkeypatch):
    """The texts that each tokenizer was trained on."""
    seen, train = [], bpe.train
    monkeypatch.setattr(bpe, "train", lambda x, n: seen.append([*x]) or train(seen[-1], n))
    return seen


def trained(*keys):
    setup = Setup(helpers.config(*keys))
    Documents(setup, "train").choose_tokenizer()
    return setup


def test_it_has_the_size_loses_nothing_and_is_the_librarys_own(keys):
    tokenizer, text = trained(*keys).tokenizer, " the cat 🙂\t\0 unseen  \r\n"
    (ids,) = tokenizer.encode([text])
    assert tokenizer.size == 320 and len(tokenizer.encode_marked([" the"])[0]) == 1
    assert tokenizer.show(ids.tolist()) == bpe.BEGIN + text + bpe.END
    theirs = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"])
    assert theirs.encode(text).ids == ids[:-1].tolist()


def test_it_is_trained_once_mended_and_the_same_every_time(keys, trainings, tmp_path):
    files = trained(*keys).tokenizer_files
    assert trained(*keys, "max_target_length=7").tokenizer_files == files and len(trainings) == 1
    (path,) = tmp_path.glob("cache/*/*/tokenizer.json")
    path.write_bytes(path.read_bytes().replace(b"cat", b"cut"))
    assert trained(*keys).tokenizer_files == files and len(trainings) == 2
    corpora.write(tmp_path / "a.jsonl", TEXTS[::-1])
    assert trained(*keys).tokenizer_files == files and len(trainings) == 3


def test_processes_that_start_together_get_one_tokenizer(keys, tmp_path):
    def host(index):
        setup, sources = Setup(helpers.config(*keys)), from_patterns("", f"{tmp_path}/a.jsonl")
        trained_tokenizer.use(setup, sources, Place(index, 3))
        return setup.config.tokenizer_path, setup.tokenizer.fingerprint

    with ThreadPoolExecutor(3) as hosts:
        assert len(set(hosts.map(host, range(3)))) == 1


def test_it_never_sees_held_out_text(keys, trainings):
    setup = trained(*keys, "eval_fraction=0.3", "packing=False", "max_target_length=300")
    held_out = Documents(setup, "eval")
    rows = [held_out.row(index)[0][1:-1].tolist() for index in range(held_out.count)]
    assert rows and sorted([*trainings[0], *map(setup.tokenizer.show, rows)]) == sorted(TEXTS)


def test_the_sample_is_limited_and_follows_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(bpe, "MAX_CHARACTERS", 1000)
    for name, count in {"a": 99, "b1": 99, "b2": 2, "b3": 99}.items():
        corpora.write(tmp_path / name, [name[-1] * 30] * count)
    sources = from_patterns("", f"{tmp_path}/a,1;{tmp_path}/b*,3")
    text = "".join(bpe.sample(sources, Reading(), 0, None))
    assert [text.count(letter) for letter in "a123"] == [250, 345, 60, 345]
    assert "".join(bpe.sample(sources, Reading(), 2, None)) == "a" * 60 + "1" * 60


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("vocab_size=5000", "too few different words for vocab_size=5000; give more text, or set"),
        ("vocab_size=256", "needs a vocab_size over 258"),
        ("train_files={}/ids.jsonl", "ids.jsonl holds token ids"),
        ("tokenizer_path=a/b", "train_tokenizer and tokenizer_path both"),
        ("use_sft=True", "is for pre-training"),
    ],
)
def test_one_message_names_the_cause(extra, cause, keys, tmp_path):
    corpora.write(tmp_path / "ids.jsonl", [[1, 2, 3]])
    assert cause in helpers.maxtext("prepare", *keys, extra.format(tmp_path)).refusal()
    assert not list(tmp_path.glob("cache/*"))


def test_loaded_weights_are_refused(keys):
    result = helpers.maxtext("check", *keys, "run_name=a", "load_parameters_path=a/b")
    assert result.status == 2 and "train_tokenizer is for a new model" in result.out + result.log


@pytest.mark.slow
def test_a_run_resumes_and_is_loaded_with_its_checkpoints_copy(keys, trainings, tmp_path):
    extra = *keys, "learning_rate_schedule_steps=4"
    whole = helpers.Run(tmp_path, "whole").train(*extra)
    broken = helpers.Run(tmp_path, "broken").train(*extra, "steps=2")
    shutil.rmtree(tmp_path / "cache")
    assert broken.train(*extra).values() == whole.values() and len(trainings) == 1
    shutil.rmtree(tmp_path / "cache")
    setup = Setup(loader.load([f"load_parameters_path={broken.items(3)}"]).config)
    assert setup.tokenizer.config.path == f"{broken.items(3).parent}/tokenizer"
    assert setup.tokenizer_files == trained(*keys).tokenizer_files
