"""Generated text, and the formats and tokenizers that users bring it with."""

import base64
import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece
from array_record.python.array_record_module import ArrayRecordWriter

from maxtext.data.readers.tf_example import example_class, frame

WORDS = ["the", "cat", "sat", "on", "a", "mat,", "and;", '"then"', "naïve", "猫", "ran", "home."]
# The settings of `write_sentencepiece` for a model like Llama 2's.
AS_LLAMA = {
    "size": 320,
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def texts(count, longest=40, seed=0):
    rng = np.random.default_rng(seed)
    return [f"{i} " + " ".join(rng.choice(WORDS, rng.integers(1, longest))) for i in range(count)]


def example(value):
    feature = {"int64_list": {"value": value}}
    if isinstance(value, str):
        feature = {"bytes_list": {"value": [value.encode()]}}
    message = example_class()(features={"feature": [{"key": "text", "value": feature}]})
    return message.SerializeToString()


def write(path, values, kind="jsonl"):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"id": index, "text": value} for index, value in enumerate(values)]
    if kind == "jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    elif kind == "json":
        path.write_text(json.dumps(rows, indent=1))
    elif kind in ("csv", "tsv"):
        with path.open("w", newline="") as file:
            table = csv.writer(file, delimiter="," if kind == "csv" else "\t", lineterminator="\n")
            table.writerows([rows[0].keys(), *(row.values() for row in rows)])
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
    elif kind in ("arrow", "arrow_stream"):
        table = pa.Table.from_pylist(rows)
        with (pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream)(path, table.schema) as out:
            out.write_table(table, max_chunksize=7)
    elif kind == "tfrecord":
        path.write_bytes(b"".join(frame(example(value)) for value in values))
    elif kind == "array_record":
        writer = ArrayRecordWriter(str(path), "group_size:4")
        for value in values:
            writer.write(example(value))
        writer.close()
    else:
        raise ValueError(kind)
    return path


def write_tfds(root):
    """A folder laid out as TFDS lays out c4/en:3.1.0."""
    folder, splits = root / "c4/en/3.1.0", {"train": 3, "validation": 1}
    for split, shards in splits.items():
        for shard in range(shards):
            name = f"c4-{split}.tfrecord-{shard:05}-of-{shards:05}"
            write(folder / name, texts(200, seed=shard + len(split)), "tfrecord")
    listed = [{"name": split, "shardLengths": ["200"] * n} for split, n in splits.items()]
    info = {"name": "c4", "fileFormat": "tfrecord", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return root


def write_sentencepiece(path, size=64, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(300)),
        model_writer=model,
        vocab_size=size,
        minloglevel=2,
        **{"model_type": "bpe"} | settings,
    )
    path.write_bytes(model.getvalue())
    return path


def write_tiktoken(path, merged):
    tokens = [bytes([byte]) for byte in range(256)] + [text.encode() for text in merged]
    path.write_text("".join(f"{base64.b64encode(x).decode()} {i}\n" for i, x in enumerate(tokens)))
    return path
