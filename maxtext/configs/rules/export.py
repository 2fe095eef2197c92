"""Rules for `maxtext export`."""

from collections.abc import Iterator

from maxtext.configs.schema import Config


def obstacles(c: Config) -> Iterator[str]:
    """Refuses a dtype that the format does not have."""
    if c.export_dtype in ("f16", "q8_0") and c.export_format != "gguf":
        other = "float16" if c.export_dtype == "f16" else "bfloat16, float16 or float32"
        yield (
            f"export_dtype={c.export_dtype} is for export_format=gguf; set that, or set "
            f"export_dtype to {other}"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the size of a shard, for the formats that are one file."""
    if c.export_format == "huggingface":
        return {}
    return {"export_shard_bytes": f"export_format={c.export_format} writes the weights as one file"}
