import pytest

from maxtext.configs import data_keys, loader

SFT = "post_train/sft.yml"


@pytest.mark.parametrize(
    ("arguments", "beneath", "expected"),
    [
        ("train_files=a", "", "files"),
        ("eval_files=a", "", "files"),
        ("train_files=a", SFT, "files"),
        (f"{SFT} train_files=a", SFT, "files"),
        ("train_files=a dataset_type=tfds", "", "tfds"),
        ("train_files=a dataset_path=b", "", "tfds"),
        ("train_files=a hf_path=b/c", SFT, "hf"),
        ("gpu/gpu_smoke_test.yml train_files=a", "", "synthetic"),
        ("", SFT, "hf"),
    ],
)
def test_files_imply_their_type_unless_other_data_is_named(arguments, beneath, expected):
    assert loader.load(arguments.split(), {}, beneath).config.dataset_type == expected


def test_eval_files_that_are_not_read_ask_for_no_evaluation():
    assert data_keys.evaluates(loader.load(["train_files=a", "eval_files=b"], {}, SFT).config)
    assert not data_keys.evaluates(loader.load(["hf_path=a/b", "eval_files=b"], {}, SFT).config)
