"""Damage in the token cache is never read as tokens, and is mended if the source is there."""

import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from maxtext.data.cache import part, prepare, token_cache
from maxtext.data.cache.recipe import Recipe
from maxtext.data.readers.documents import Reading
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.runtime.cluster import Place
from tests import corpora, helpers
from tests import huggingface as hf

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The fixtures hold these, in parts of 5,000.
DOCUMENTS = [[(i * j) % 1000 for j in range(1, 100 + 7 * i)] for i in range(40)]
SECOND = "00000-00001"


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "PART_SIZE", 5000)
    source = corpora.write(tmp_path / "ids.jsonl", DOCUMENTS)
    return Recipe(storage.find(str(source)), Reading(), None)


@pytest.fixture(params=["new", "token_cache_v1", "token_cache_v2"])
def folder(request, recipe, tmp_path):
    if request.param == "new":
        return Path(opened(recipe, tmp_path).folder)
    return Path(shutil.copytree(FIXTURES / request.param, recipe.folder(str(tmp_path))))


def opened(recipe, root):
    return prepare.prepare(recipe, str(root), Place(), lambda _: None)


def documents_of(cache):
    ends = np.cumsum(cache.read_lengths(0, cache.documents)).tolist()
    return [cache.read_tokens(a, b).tolist() for a, b in zip([0, *ends], ends, strict=False)]


def xor(path, at, bits=1):
    content = bytearray(path.read_bytes())
    content[at] ^= bits
    path.write_bytes(content)


def swap_documents(path):
    content = path.read_bytes()
    path.write_bytes(content[100:200] + content[:100] + content[200:])


DAMAGE = {
    "a token": lambda path: xor(path, 1000),
    "the last token's block": lambda path: xor(path, -200),
    "a length": lambda path: xor(path, -8, 8),
    "a length's high byte": lambda path: xor(path, -6, 16),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "tokens out of order": swap_documents,
    "cut short": lambda path: os.truncate(path, 5),
    "deleted": Path.unlink,
}


def test_a_whole_cache_opens_without_its_source(folder, tmp_path):
    (tmp_path / "ids.jsonl").unlink()
    cache = token_cache.TokenCache(str(folder))
    assert documents_of(cache) == DOCUMENTS
    assert cache.digest == "00859ea8a2c3b4e8"
    assert helpers.content(folder).items() >= {
        (path, content)
        for path, content in helpers.content(FIXTURES / "token_cache_v2").items()
        if path.name != "manifest.json"
    }


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_part_is_refused_alone_and_made_again_from_its_source(
    damage, folder, recipe, tmp_path
):
    path = folder / f"{SECOND}.tokens"
    whole = path.read_bytes()
    damage(path)
    with pytest.raises(UserError, match=rf"is damaged \({SECOND}.tokens\)"):
        documents_of(token_cache.TokenCache(str(folder)))
    assert documents_of(opened(recipe, tmp_path)) == DOCUMENTS
    assert path.read_bytes() == whole


def test_no_flipped_bit_in_any_file_changes_what_is_read(recipe, tmp_path):
    cache, rng = opened(recipe, tmp_path), np.random.default_rng(0)
    folder, facts = Path(cache.folder), (cache.digest, cache.skipped, cache.greatest_id)
    whole = helpers.content(folder)
    for name, content in whole.items():
        for at in rng.integers(len(content), size=6):
            for other, original in whole.items():
                (folder / other).write_bytes(original)
            xor(folder / name, at, 1 << int(rng.integers(8)))
            if name.suffix == ".json" and name.stem != "manifest":  # Only then are they read.
                (folder / "manifest.json").unlink()
            cache = opened(recipe, tmp_path)
            assert documents_of(cache) == DOCUMENTS
            assert (cache.digest, cache.skipped, cache.greatest_id) == facts


def test_version_1_lengths_that_still_add_up_stop_the_run_that_used_them(recipe, tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "token_cache_v1", recipe.folder(str(tmp_path))))
    content = (path := folder / f"{SECOND}.tokens").read_bytes()
    path.write_bytes(content[:-8] + content[-4:] + content[-8:-4])
    with pytest.raises(UserError, match="It is mended; run the command again"):
        documents_of(opened(recipe, tmp_path))
    assert documents_of(opened(recipe, tmp_path)) == DOCUMENTS


def test_a_source_that_has_changed_or_gone_does_not_mend_an_open_cache(recipe, tmp_path):
    cache = opened(recipe, tmp_path)
    xor(Path(cache.folder, f"{SECOND}.tokens"), 1000)
    corpora.write(tmp_path / "ids.jsonl", DOCUMENTS[::-1])
    with pytest.raises(UserError, match="its source now gives other tokens"):
        documents_of(cache)
    (tmp_path / "ids.jsonl").unlink()
    with pytest.raises(UserError, match=r"cannot be made again \(.*ids.jsonl"):
        documents_of(cache)


def test_a_cache_of_more_parts_than_stay_open_survives_its_deletion(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "PART_SIZE", 1)
    monkeypatch.setattr(token_cache, "_OPEN_PARTS", 4)
    cache = opened(recipe, tmp_path)
    assert documents_of(cache) == DOCUMENTS
    shutil.rmtree(cache.folder)
    with ThreadPoolExecutor(4) as readers:
        assert list(readers.map(documents_of, [cache] * 4)) == [DOCUMENTS] * 4


def test_the_bits_of_negative_weights_are_stored_whole(tmp_path):
    documents = [np.array([1, 2, np.float32(-1).view(np.int32)], np.int32)]
    part.write_part(str(tmp_path), described := part.describe("0-0", documents, 0), documents)
    token_cache.write_manifest(str(tmp_path), [described])
    stored = token_cache.TokenCache(str(tmp_path)).read_tokens(0, 3)
    np.testing.assert_array_equal(stored.astype(np.int32), documents[0])


def test_a_long_document_is_written_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(part, "_TOKENS_AT_A_TIME", 2**14)
    document = np.arange(2**21, dtype=np.int32) % 50_000
    tracemalloc.start()
    try:
        part.write_part(str(tmp_path), described := part.describe("0-0", [document], 0), [document])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < document.nbytes / 16
    token_cache.write_manifest(str(tmp_path), [described])
    stored = token_cache.TokenCache(str(tmp_path)).read_tokens(0, len(document))
    np.testing.assert_array_equal(stored, document)


@pytest.mark.parametrize("job", ["train", "sft"])
def test_prepare_finds_and_mends_damage_anywhere(job, tmp_path):
    rows = [{"tokens": ids, "text": ids} for ids in DOCUMENTS]
    keys = [
        *("dataset_type=files", f"train_files={hf.write_rows(tmp_path / 'a.jsonl', rows)}"),
        *(f"data_cache_dir={tmp_path}/cache", "vocab_size=1000"),
    ]
    assert "damaged" not in helpers.maxtext("prepare", job, *keys).succeeded().log
    whole = helpers.content(tmp_path / "cache")
    xor(*tmp_path.glob("cache/*/*.tokens"), 100)
    assert "is damaged" in helpers.maxtext("prepare", job, *keys).succeeded().log
    assert helpers.content(tmp_path / "cache") == whole
