import json

import jax
import numpy as np
import pytest

from tests import helpers
from tests.kernels.forests import path_to, random_parents
from tests.reference_cases import REFERENCE, stored_rows

CASE = REFERENCE / "default_linen_scanned"
THEIRS = [
    *json.loads((CASE / "case.json").read_text())["model_overrides"],
    *("attention=autoselected", f"load_parameters_path={CASE}/checkpoints/4/items"),
]
WINDOW = ["attention_type=local_sliding", "sliding_window_size=4"]


def attempt(tmp_path, rows, arguments):
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = f"input_file={source}", f"output_file={tmp_path}/out.jsonl"
    return helpers.maxtext("score", *arguments, *files)


def score(tmp_path, rows, arguments=THEIRS):
    attempt(tmp_path, rows, arguments).succeeded()
    return list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))


def test_chains_get_maxtexts_token_losses(tmp_path):
    chains = [chain.tolist() for row in stored_rows(CASE / "expected.npz") for chain in row]
    answers = score(tmp_path, [{"tokens": tokens} for tokens in [*chains, [], [7]]])
    assert [answer["tokens"] for answer in answers[:-2]] == chains
    assert answers[-2:] == [{"tokens": [], "logprobs": []}, {"tokens": [7], "logprobs": [None]}]
    expected = np.load(CASE / "expected.npz")
    ours = [value for answer in answers for value in answer["logprobs"][1:]]
    theirs = -expected["token_loss"][expected["targets_segmentation"] > 0]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_tree_scores_as_its_paths_do(tmp_path):
    rng = np.random.default_rng(0)
    parents, tokens = random_parents(rng, 90, turn=0.2), rng.integers(256, size=90)
    paths = [{"tokens": tokens[path_to(parents, token)].tolist()} for token in range(90)]
    tree, *answers = score(
        tmp_path, [{"tokens": tokens.tolist(), "parents": parents.tolist()}, *paths]
    )
    assert tree["logprobs"] == pytest.approx([path["logprobs"][-1] for path in answers], abs=1e-4)
    assert tree["logprobs"].count(None) == list(parents).count(-1)


def test_a_window_narrows_a_tree_as_it_does_its_paths(tmp_path):
    parents = [*range(-1, 8), 5, 9, 10, 11, 12]
    paths = path_to(parents, 8), path_to(parents, 13)
    rows = [{"tokens": list(range(14)), "parents": parents}, *({"tokens": x} for x in paths)]
    (tree, chain, fork), (_, whole_chain, _) = (
        score(tmp_path, rows, THEIRS + x) for x in (WINDOW, [])
    )
    for path, alone in zip(paths, (chain, fork), strict=True):
        assert [tree["logprobs"][i] for i in path] == pytest.approx(alone["logprobs"], abs=1e-5)
    assert chain["logprobs"][:5] == pytest.approx(whole_chain["logprobs"][:5], abs=1e-5)
    assert abs(chain["logprobs"][5] - whole_chain["logprobs"][5]) > 1e-3


def test_our_checkpoint_needs_no_model_or_tokenizer_keys(tmp_path):
    items = helpers.Run(tmp_path).train("decoder_block=qwen3", "use_qk_norm=True").items(3)
    (answer,) = score(tmp_path, [{"text": "hé"}], [f"load_parameters_path={items}"])
    assert answer["tokens"] == [254, 104, 195, 169, 255]
    assert jax.tree.all([value < 0 for value in answer["logprobs"][1:]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": [1, 256]}, "token 256 is outside vocab_size=256"),
        ({"tokens": [1, -1]}, "token ids must be from 0"),
        ({"tokens": [1, 2.5]}, "a list of token ids"),
        ({"tokens": [1, 2], "parents": [-1]}, "one index for each of 2 tokens"),
        ({"tokens": [1, 2, 3, 4], "parents": [-1, 0, 0, 1]}, "depth-first order"),
        ({"text": "hello"}, "text needs a tokenizer"),
        ({"txt": "hello"}, 'either "text" or "tokens"'),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(row, message, tmp_path):
    refusal = attempt(tmp_path, [{"tokens": [1]}, row], THEIRS).refusal()
    assert "in.jsonl, line 2: " in refusal
    assert message in refusal
    assert not (tmp_path / "out.jsonl").exists()
