"""All of MaxText's smoke cases, under both APIs, on its own sample of C4 and its tokenizer."""

import pytest

from tests import helpers, smoke


@pytest.mark.parametrize("name", smoke.RUNS)
@pytest.mark.parametrize("api", helpers.APIS)
def test_case(name, api, tmp_path):
    samples = helpers.assets() / "sample_data"
    dataset, tokenizer = samples / "c4_en_dataset_minimal", samples / "tokenizer.llama2"
    smoke.check_run(name, api, tmp_path, dataset, tokenizer, 32000)
