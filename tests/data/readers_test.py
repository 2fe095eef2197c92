"""Every format, as people save it, gives the same documents."""

import contextlib
import gzip
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.data.readers import documents, json_text, plain
from maxtext.data.readers.stream import open_stream
from maxtext.errors import UserError
from maxtext.io import storage
from tests import corpora

TEXTS = [*corpora.texts(40), 'two\nlines, "quoted"; and\ta tab', "\u2028 is no line end"]
TEXT_KINDS = ["jsonl", "json", "csv", "tsv"]
BINARY_KINDS = ["parquet", "arrow", "arrow_stream", "tfrecord", "array_record"]
COMPRESSIONS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zstd": lambda data: b"".join(
        pa.compress(x, "zstd", asbytes=True) for x in (data[:99], data[99:])
    ),
}


def read(path, **reading):
    (file,) = storage.find(str(path))
    with open_stream(file) as stream:
        found = documents.read(stream, documents.Reading(**reading))
        return [x.tolist() if hasattr(x, "tolist") else x for x in found]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def refusal(path, **reading):
    with pytest.raises(UserError) as error:
        read(path, **reading)
    return str(error.value)


@pytest.mark.parametrize("compress", COMPRESSIONS.values(), ids=COMPRESSIONS)
@pytest.mark.parametrize("kind", TEXT_KINDS + BINARY_KINDS)
def test_a_format_is_told_by_its_content(kind, compress, tmp_path):
    path = corpora.write(tmp_path / "my data [1]" / "part [a].dat", TEXTS, kind)
    assert read(saved(path, compress(path.read_bytes()))) == TEXTS


@pytest.mark.parametrize("kind", ["jsonl", "json", *BINARY_KINDS])
def test_token_ids_are_taken_as_they_are(kind, tmp_path):
    ids = [[0, 5, 0], [70_000, 1]]
    assert read(corpora.write(tmp_path / "ids", ids, kind), accepts_text=False) == ids


def test_a_tfrecord_from_tensorflows_own_layout_is_read(tmp_path):
    """The bytes are spelled out, so that our writer and reader cannot be wrong together."""
    example = b"\x0a\x10\x0a\x0e\x0a\x04text\x12\x06\x0a\x04\x0a\x02hi"
    assert corpora.example("hi") == example
    empty_record = bytes(8) + bytes.fromhex("29039807d8ea82a2")
    assert "no column 'text'" in refusal(saved(tmp_path / "a", empty_record))


SAVINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no final newline": lambda text: text.rstrip("\n"),
    "blank lines around": lambda text: f"\n\n{text}\n\n",
    "upper-case column": lambda text: text.replace("text", "Text"),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize("kind", [*TEXT_KINDS, "txt"])
def test_files_as_people_save_them(kind, save, tmp_path):
    path = tmp_path / f"a.{kind}"
    saved(path, "\n".join(TEXTS) + "\n") if kind == "txt" else corpora.write(path, TEXTS, kind)
    expected = ["\n".join(TEXTS)] if kind == "txt" else TEXTS
    assert read(saved(path, save(path.read_text()))) == expected


@pytest.mark.parametrize(
    "content",
    [
        'id;text\n1;a, b\n\n;\n2;"c;\nd"\n',
        'Exported today\n\nid, Text ,\n1,"a, b",\n2,"c;\nd",\n',
        'sep=;\ntext;id\n"a, b";1\n"c;\nd";2',
        'id, text\n1, "a, b"\n2, "c;\nd"\n',
        'text\na, b\n"c;\nd"\n',
        'Text\nid,text\n1,"a, b"\n2,"c;\nd"\n',
    ],
)
def test_tables_as_spreadsheets_save_them(content, tmp_path):
    assert read(saved(tmp_path / "a.csv", content)) == ["a, b", "c;\nd"]


@pytest.mark.parametrize(
    "start", ["[Chapter 1]", "{ a poem }", "First, text, then more", "text", "PAR1 is"]
)
def test_prose_is_not_taken_for_a_format(start, tmp_path):
    assert read(saved(tmp_path / "a.txt", f"{start}\nand so on")) == [f"{start}\nand so on"]


def test_what_a_document_is_in_plain_text(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.txt", "one\ntwo\n\n \nthree\n")
    assert read(path, text_documents="line") == ["one", "two", "three"]
    assert read(path, text_documents="paragraph") == ["one\ntwo", "three"]
    monkeypatch.setattr(plain, "DOCUMENT_SIZE", 6)
    assert read(path) == ["one\ntwo", " \nthree"]


def test_a_named_column_of_a_table_may_hold_ids(tmp_path):
    assert read(saved(tmp_path / "a.csv", 'id,ids\n1,"[5, 6]"'), column="ids") == [[5, 6]]


def test_empty_and_null_texts_are_marked(tmp_path):
    assert read(corpora.write(tmp_path / "a", ["a", "", None, " \n", []])) == ["a"] + [None] * 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: this is not valid JSON"),
        ("a.txt", '{"text": "a', "a.txt, line 1: this is not valid JSON"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"body": 1, "id": 2}',
            "line 2: there is no column 'text', only ['body', 'id']",
        ),
        ("a.jsonl", '{"text": 5}', "line 1: expected text or a list of token ids, not 5"),
        ("a.jsonl", '{"text": [1, true]}', "line 1: expected text or a list of token ids"),
        ("a.jsonl", '{"text": "\\ud800"}', "is not valid text"),
        ("a.jsonl", '{"text": ' + "[" * 200_000, "line 1: the JSON is nested too deeply"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}\n', "line 3: expected ',' in the array"),
        ("a.json", '[\n{"text": "a"},\n{"text":\noops}]', "line 4: this is not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[]', "line 2: more follows"),
        ("a.csv", "id,body\n1,a", "line 1: there is no column 'text', only ['id', 'body']"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d', "line 4: this row has 3 cells and the header 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\nc', "line 3: the quotes"),
        ("a.csv", "id,type,body\n1,text,a\n2,text,b", "line 1: there is no column 'text'"),
        ("a.csv", "body,tokens\na,412", "line 1: there is no column 'text'"),
        ("a.bin", b"\x01\0\x32\x01\x66\x13", "is binary"),
        ("a.tar", b"a.jsonl" + bytes(500), "is binary"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: "),
        ("a.parquet", documents.LFS_POINTER + b"v1\noid sha256:0\n", "a Git LFS pointer"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_record_is_refused_with_its_place(name, content, message, tmp_path):
    assert message in refusal(saved(tmp_path / name, content))


def test_a_tfrecord_checksum_is_verified(tmp_path):
    path = corpora.write(tmp_path / "a", ["first", "second"], "tfrecord")
    damaged = saved(path, path.read_bytes().replace(b"second", b"secand"))
    assert "record 2: it fails its checksum" in refusal(damaged)


@pytest.mark.parametrize(
    ("kind", "compression"),
    [*((kind, "plain") for kind in BINARY_KINDS), ("jsonl", "gzip"), ("jsonl", "zstd")],
)
def test_a_file_that_was_cut_short_is_refused(kind, compression, tmp_path):
    path = corpora.write(tmp_path / "a", TEXTS, kind)
    content = COMPRESSIONS[compression](path.read_bytes())
    assert str(path) in refusal(saved(path, content[: len(content) // 2 + 1]))


def test_an_arrow_batch_that_claims_to_be_huge_is_refused(tmp_path):
    content = corpora.write(tmp_path / "a.arrow", TEXTS[:5], "arrow_stream").read_bytes()
    _, batch = pa.ipc.MessageReader.open_stream(content)
    true, claimed = (size.to_bytes(8, "little") for size in (batch.body.size, 2**60))
    damaged = saved(tmp_path / "a.arrow", content.replace(true, claimed))
    assert "its stated size may be damaged" in refusal(damaged)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@given(
    st.lists(st.text(min_size=1).filter(str.strip), min_size=1), st.integers(1, 9), st.booleans()
)
def test_a_json_array_is_read_through_any_window(scratch, texts, window, escaped):
    content = json.dumps([{"n": -1.5e9, "text": text} for text in texts], ensure_ascii=escaped)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_CHUNK_SIZE", window)
        assert read(saved(scratch / "a.json", content)) == texts


@settings(max_examples=150)
@given(st.sampled_from(TEXT_KINDS + BINARY_KINDS), st.floats(0, 0.999), st.integers(0, 255))
def test_a_changed_byte_never_gives_a_traceback(scratch, kind, where, byte):
    path = corpora.write(scratch / f"b.{kind}", TEXTS[:5], kind)
    content = bytearray(path.read_bytes())
    content[int(where * min(len(content), 2000))] = byte
    with contextlib.suppress(UserError):
        assert all(isinstance(x, str | None) for x in read(saved(path, bytes(content))))
