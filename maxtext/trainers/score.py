"""Log-probabilities of given tokens, each given its ancestors."""

import functools
import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext.checkpoints import record
from maxtext.configs.schema import Config
from maxtext.data import trees
from maxtext.data.batch import Batch
from maxtext.data.loader import to_devices
from maxtext.data.readers import json_text
from maxtext.data.readers.documents import to_document
from maxtext.data.readers.stream import Stream, open_stream
from maxtext.data.trees import Forest
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.parallel import axes
from maxtext.reporting import console
from maxtext.trainers import devices, pretrained
from maxtext.trainers.inputs import Inputs, with_room_for_tags
from maxtext.training.losses.cross_entropy import token_losses

_PACKED_LENGTH = 2048  # Short inputs share rows of up to this many tokens.
log = logging.getLogger(__name__)


def score(config: Config) -> None:
    pretrained.require(config, "score", "input_file", "output_file")
    config = with_room_for_tags(config)
    output = storage.absolute(config.output_file)
    if storage.is_folder(output) or output == storage.absolute(config.input_file):
        raise UserError(f"output_file={output} is a folder, or the input; name another file")
    storage.require_writable(os.path.dirname(output), "output_file")
    with devices.on_mesh(config) as mesh:
        model = devices.build_model(config, mesh)
        forests = _Reader(config).read()
        params = pretrained.load_parameters(config, model, mesh)
        lines = [json.dumps(row) + "\n" for row in _answers(model, params, forests, mesh)]
    if jax.process_index() == 0:
        storage.write(output, "".join(lines).encode())
    log.info("Wrote %d rows to %s", len(lines), output)


def _answers(
    model: Model, params: Tree, forests: Sequence[Forest], mesh: Mesh
) -> Iterator[dict[str, Any]]:
    @functools.partial(jax.jit, out_shardings=jax.P())
    def logprobs(params: Tree, batch: Batch) -> jax.Array:
        return -token_losses(model.output(params, batch), batch.targets)

    lengths, size = [len(item.tokens) for item in forests], axes.size(*axes.ROWS)
    length = max(1, *lengths, min(_PACKED_LENGTH, -(-sum(lengths) // size)))
    length += -length % axes.size("context")
    rows, done = trees.fill_rows(forests, length), 0
    with console.progress("Scoring") as show:
        while group := list(itertools.islice(rows, size)):
            batch = trees.pack_forests(group + [[]] * (size - len(group)), length)
            on_devices = to_devices(functools.partial(_take, batch), size, mesh)
            for row, values in zip(group, np.asarray(logprobs(params, on_devices)), strict=False):
                remaining = iter(values.tolist())
                for item in row:
                    own = zip(item.parents, remaining, strict=False)
                    scores = [value if parent >= 0 else None for parent, value in own]
                    yield {"tokens": item.tokens.tolist(), "logprobs": scores}
                done += len(row)
            show(done / len(forests))


def _take(batch: Batch, rows: range) -> Batch:
    return jax.tree.map(lambda field: field[rows], batch)


class _Reader:
    """Checks every row before anything is compiled."""

    def __init__(self, config: Config) -> None:
        self._config, self._inputs = config, Inputs(config)
        saved = record.read_record(record.items_folder(config.load_parameters_path))
        self._trained_with = saved.data.get("tokenizer") if saved else None

    def read(self) -> list[Forest]:
        files = storage.find(self._config.input_file)
        if len(files) != 1:
            raise UserError(
                f"input_file={self._config.input_file} matches {len(files)} files, not 1"
            )
        with open_stream(files[0]) as stream:
            return [self._forest(stream, line, row) for line, row in json_text.values(stream)]

    def _forest(self, stream: Stream, line: int, row: Any) -> Forest:
        c = self._config
        tokens = self._tokens(stream, line, row)
        if tokens.max(initial=0) >= c.vocab_size:
            raise stream.error(line, f"token {tokens.max()} is outside vocab_size={c.vocab_size}")
        try:
            forest = trees.checked_forest(tokens.tolist(), row.get("parents"))
            forest = forest.within_window(c.sliding_window_size)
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
        if self._inputs.tokenizer is None:
            raise stream.error(
                line, "text needs a tokenizer: set tokenizer_type and tokenizer_path"
            )
        if self._trained_with not in (None, self._inputs.tokenizer.fingerprint):
            log.warning(
                "The tokenizer, add_bos or add_eos is not what the weights were trained with"
            )
            self._trained_with = None
        return self._inputs.tokenizer.encode([row["text"]])[0]
