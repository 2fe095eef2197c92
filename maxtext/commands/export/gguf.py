"""export_format=gguf: a whole model with its tokenizer, as one file that llama.cpp runs."""

import collections
import functools
import logging
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext.checkpoints.gguf import architectures, file, vocabulary
from maxtext.commands.export import contents, rounding
from maxtext.commands.export.dtype import load_with_start, report, without_rounding
from maxtext.inference.text import stop_tokens
from maxtext.jobs.setup import Setup
from maxtext.models.weights import Tree

FILE = "model.gguf"
log = logging.getLogger(__name__)


def prepare(setup: Setup, mesh: Mesh) -> contents.Contents:
    """Returns the file, with any adapter merged in. All refusals come before the weights load."""
    setup.config = config = without_rounding(setup)
    dtype = "f16" if config.export_dtype in ("", "float16") else config.export_dtype
    exporter = contents.make_exporter(setup)
    model = architectures.choose(exporter, setup.weights.longest_position(config.max_target_length))
    metadata = {f"{model.name}.{key}": value for key, value in model.metadata().items()}
    stops = stop_tokens(setup.weights.origin, setup.tokenizer)
    metadata |= vocabulary.metadata(setup.tokenizer, config.vocab_size, stops)
    shapes: dict[str, file.Shape] = {}

    def matrices(values: Tree) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the tensors that are rounded, and notes the shapes of all for the header."""
        for name, x in model.tensors(exporter.tensors(values)):
            shapes[name] = x.shape
            if file.is_rounded(name, x.shape):
                yield name, x

    if dtype == "float32":
        values = setup.load_parameters(exporter.model, mesh)
        _exhaust(matrices(values))
    else:
        values, before, unknown = load_with_start(setup, exporter, mesh, matrices)
        rounded = functools.partial(file.rounded, dtype=dtype)
        report(dtype, rounding.measure(matrices(values), before, rounded), unknown)
    _note_narrow_matrices(shapes, dtype)

    def write(folder: str) -> None:
        tensors = model.tensors(exporter.tensors(values))
        if jax.process_index() == 0:
            file.write(f"{folder}/{FILE}", model.name, metadata, shapes, tensors, dtype)
        _exhaust(tensors)  # The other processes hold parts of each.

    has_template = "tokenizer.chat_template" in metadata
    command = f"llama-cli -m {FILE}" if has_template else f'llama-completion -m {FILE} -p "I love"'
    return contents.Contents(
        summary=f"a GGUF file of llama.cpp's {model.name} in {dtype}",
        library="gguf",
        usage=f"```sh\n{command}\n```",
        weight_files=[FILE],
        write_weights=write,
        is_quantized=dtype == "q8_0",
    )


def _exhaust(tensors: Iterator[object]) -> None:
    collections.deque(tensors, maxlen=0)


def _note_narrow_matrices(shapes: dict[str, file.Shape], dtype: str) -> None:
    matrices = [shape for name, shape in shapes.items() if file.is_rounded(name, shape)]
    wanted, _ = file.DTYPES[dtype]
    if others := [shape[-1] for shape in matrices if file.matrix_type(dtype, shape) != wanted]:
        log.warning(
            f"{len(others)} of {len(matrices)} matrices are written in f16: {dtype} has blocks of "
            f"32, which do not divide their rows of {', '.join(map(str, sorted(set(others))))}"
        )
