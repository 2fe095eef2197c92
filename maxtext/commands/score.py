"""`maxtext score`: the log-probability of each given token, given its ancestors."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext.commands import row_files
from maxtext.data import trees
from maxtext.data.batch import Batch
from maxtext.data.loader import to_devices
from maxtext.data.readers import json_text
from maxtext.data.readers.documents import to_document
from maxtext.data.readers.stream import Stream, open_stream
from maxtext.data.trees import Forest
from maxtext.errors import Overflow
from maxtext.io import storage
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import build_model
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.parallel import axes
from maxtext.reporting import console
from maxtext.training.losses.logprobs import token_logprobs

_PACKED_LENGTH = 2048  # Short inputs share rows of up to this many tokens.
log = logging.getLogger(__name__)


def score(invocation: Invocation) -> None:
    """Writes a line of output_file for each row of input_file."""
    invocation.config.require("score", "load_parameters_path", "input_file", "output_file")
    setup = Setup.for_weights(invocation.config)
    config = setup.config
    output = row_files.guarded_output(config, _is_own)
    with devices.on_mesh(config) as mesh:
        model = build_model(config, mesh)
        forests = Reader(setup).read(row_files.find_input(config))
        params = setup.load_parameters(model, mesh)
        row_files.write(output, scored_rows(model, params, forests, mesh))


def _is_own(row: Any) -> bool:
    return isinstance(row, dict) and set(row) == {"tokens", "logprobs"}


@functools.partial(jax.jit, static_argnums=0, out_shardings=jax.P())
def _logprobs(model: Model, params: Tree, batch: Batch) -> jax.Array:
    return token_logprobs(model.output(params, batch), batch.targets)


def scored_rows(
    model: Model, params: Tree, forests: Sequence[Forest], mesh: Mesh
) -> Iterator[dict[str, Any]]:
    """Yields each forest's tokens and log-probabilities. A root has none."""
    lengths, size = [len(item.tokens) for item in forests], axes.size(*axes.ROWS)
    length = max(1, *lengths, min(_PACKED_LENGTH, -(-sum(lengths) // size)))
    if length < _PACKED_LENGTH:  # Each length is compiled, and Python may ask many times.
        length = 1 << (length - 1).bit_length()
    length += -length % axes.size("context")
    rows, done = trees.fill_rows(forests, length), 0
    with console.progress("Scoring") as show:
        while group := list(itertools.islice(rows, size)):
            batch = trees.pack_forests(group + [[]] * (size - len(group)), length)
            on_devices = to_devices(functools.partial(_take, batch), size, mesh)
            results = np.asarray(_logprobs(model, params, on_devices))
            if not np.isfinite(results[batch.weights != 0]).all():
                raise Overflow("the log-probabilities")
            for row, values in zip(group, results, strict=False):
                remaining = iter(values.tolist())
                for item in row:
                    own = zip(item.parents, remaining, strict=False)
                    scores = [value if parent >= 0 else None for parent, value in own]
                    yield {"tokens": item.tokens.tolist(), "logprobs": scores}
                done += len(row)
            show(done / len(forests))


def _take(batch: Batch, rows: range) -> Batch:
    return jax.tree.map(lambda field: field[rows], batch)


class Reader:
    """Reads JSON Lines as forests, and checks every row before anything is compiled."""

    def __init__(self, setup: Setup) -> None:
        self._config, self._setup = setup.config, setup
        self._trained_with = setup.weights.tokenizer_fingerprint

    def read(self, file: storage.File) -> list[Forest]:
        """Returns each row's tokens, with their parents."""
        with open_stream(file) as stream:
            return [self._forest(stream, line, row) for line, row in json_text.values(stream)]

    def _forest(self, stream: Stream, line: int, row: Any) -> Forest:
        c = self._config
        tokens = self._tokens(stream, line, row)
        if tokens.max(initial=0) >= c.vocab_size:
            raise stream.error(line, f"token {tokens.max()} is outside vocab_size={c.vocab_size}")
        try:
            forest = trees.checked_forest(tokens.tolist(), row.get("parents"))
        except ValueError as error:
            raise stream.error(line, str(error)) from None
        depth = forest.depths.max(initial=0) + 1
        if 0 < c.trainable_position_size < depth:
            raise stream.error(
                line, f"it is {depth} deep, over the model's trainable_position_size"
            )
        return forest

    def _tokens(self, stream: Stream, line: int, row: Any) -> np.ndarray:
        if not isinstance(row, dict) or ("text" in row) == ("tokens" in row):
            raise stream.error(line, 'a row must be an object with either "text" or "tokens"')
        if isinstance(row.get("tokens"), list):
            ids = to_document(stream, line, row["tokens"])
            return np.asarray([] if ids is None else ids, np.int32)
        if not isinstance(row.get("text"), str):
            raise stream.error(line, '"text" must be a string, and "tokens" a list of ids')
        stream.check_text(line, row["text"])
        if (tokenizer := self._setup.tokenizer_for_text()) is None:
            raise stream.error(
                line, "text needs a tokenizer: set tokenizer_type and tokenizer_path"
            )
        if self._trained_with not in (None, tokenizer.fingerprint):
            log.warning(
                "The tokenizer, add_bos or add_eos is not what the weights were trained with"
            )
            self._trained_with = None
        return tokenizer.encode([row["text"]])[0]
