"""`--help`, `--help=all` and `--help=WORD`."""

import re

import pytest

from maxtext.cli import commands
from maxtext.configs.schema import Config
from tests import helpers


def shown(*arguments):
    return helpers.maxtext(*arguments).succeeded().out


def listed_keys(text):
    return set(re.findall(r"^  ([\w.]+)=.*\n {6}\S", text, re.MULTILINE))


@pytest.mark.parametrize("command", commands.with_config())
def test_a_commands_help_is_short_and_has_an_example_and_its_main_keys(command):
    text = shown(command, "--help")
    assert len(text.splitlines()) <= 48 and max(map(len, text.splitlines())) <= 100
    assert re.search(f"Example:\n(  .*\n)*  (.* [|] )?maxtext {command} ", text)
    assert 6 <= len(listed_keys(text)) <= 12
    assert listed_keys(text) < listed_keys(shown(command, "--help=all"))


@pytest.mark.parametrize("command", commands.trainers())
def test_a_job_lists_the_keys_that_it_takes_and_no_other(command):
    taken = set(Config.model_fields)
    for row in commands.with_config().values():
        for group in set(row.keys) - set(commands.COMMANDS[command].keys):
            taken -= group.model_fields.keys()
    assert listed_keys(shown(command, "--help=all")) == taken


def test_the_first_help_lists_the_commands_and_no_key():
    text = shown("--help")
    assert all(f"  {name} " in text for name in commands.COMMANDS) and not listed_keys(text)
    assert listed_keys(shown("--help=all")) == Config.model_fields.keys()
    assert all(field.description for field in Config.model_fields.values())


def test_a_job_shows_its_own_defaults():
    assert "  learning_rate=2e-05\n" in shown("sft", "-h")
    assert "  learning_rate=3e-05\n" in shown("train", "-h")


def test_a_word_finds_keys_of_every_kind():
    text = shown("train", "--help=VOCAB")
    assert {"vocab_size", "ici_tensor_parallelism"} <= listed_keys(text)  # By name, by meaning.
    assert re.search("unused, as the loss.*\n  num_vocab_tiling", text)
    assert "enable_single_controller" in shown("--help=pathways")
    assert "For other commands:\n  export_dtype" in shown("train", "--help=export_dtype")
    assert "no key has the word" in helpers.maxtext("train", "--help=(zebra").refusal()
