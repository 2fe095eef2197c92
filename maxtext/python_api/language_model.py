"""`maxtext.LanguageModel`: weights that stay loaded, to score, generate and export."""

import collections
import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from maxtext.cli import commands
from maxtext.commands import export, score
from maxtext.commands.answer_rows import AnswerRows
from maxtext.commands.prompt_file import PromptFile
from maxtext.configs import loader, rules, schema
from maxtext.errors import UserError, shorten
from maxtext.inference.requests import Answer
from maxtext.inference.weights import Weights
from maxtext.io import storage
from maxtext.jobs import generation
from maxtext.jobs.builders import devices
from maxtext.jobs.setup import Setup
from maxtext.models import families
from maxtext.parallel import matmul
from maxtext.python_api import calls
from maxtext.python_api.arguments import Arguments
from maxtext.python_api.records import InMemory, as_table
from maxtext.reporting import console
from maxtext.runtime import cluster

# Keys for the inputs and outputs of commands, which the methods take and return themselves.
_REPLACED = "load_parameters_path", "prompt", *schema.Scoring.model_fields
_FIXED_AT_LOADING = "decode_weight_dtype", "sample_after_training", "max_prefill_predict_length"
_KEYS_OF_A_CALL = [
    *(key for key in schema.Generating.model_fields if key not in (*_REPLACED, *_FIXED_AT_LOADING)),
    "init_weights_seed",
]
_STRATEGY = "decode_sampling_strategy"  # A call that gives another forgets the old one's keys.
_OF_A_STRATEGY = [f"decode_sampling_{name}" for name in ("temperature", "top_k", "nucleus_p")]
log = logging.getLogger(__name__)


class LanguageModel:
    """A model's weights on the devices, with its tokenizer.

    Args:
      path: A run's folder, a checkpoint, a Hugging Face folder or a name on the hub, as for
        `load_parameters_path`. Leave it out if `lora.lora_restore_path` names an adapter, whose
        base model is then loaded.
      **keys: Any keys of `maxtext generate`, such as `dtype` or `ici_tensor_parallelism`. Those for
        sampling become the defaults of `generate`. A model of your own family needs `custom_job`.

    Raises:
      UserError: if the weights cannot be read, or a key is wrong. The methods raise it too.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, **keys: Any) -> None:
        if replaced := [key for key in _REPLACED if key in keys]:
            raise UserError(f"LanguageModel takes no {replaced[0]}; its methods have arguments")
        self._keys = keys
        arguments = Arguments.of(keys | {"load_parameters_path": path})
        command = commands.with_config()["generate"]
        with calls.call(), calls.invoked(command, arguments.words, arguments.code) as invocation:
            if not invocation.config.load_parameters_path:
                raise UserError("LanguageModel needs the path or the name of a model")
            self._invocation, self._setup = invocation, Setup.for_weights(invocation.config)
            with devices.on_mesh(self._setup.config) as mesh:
                self._decoder = generation.decoder_of_stored_weights(self._setup, mesh)
                self._params = self._setup.load_parameters(self._decoder.model, mesh)
        self._decoding_weights: Weights | None = None

    def score(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        """Returns the log-probability of each token of each input, as `maxtext score` does.

        Args:
          inputs: Each is a text, a list of token ids, or a dict of `"tokens"` and their `"parents"`
            for a tree. A text gets the beginning and end tokens that training adds.

        Returns:
          For each input, a dict of its `"tokens"` and their `"logprobs"`. The first token has None.
        """
        rows = [_as_row(own, "text") for own in _listed("inputs", inputs)]
        with self._on_mesh() as mesh:
            forests = score.Reader(self._setup).read(InMemory.of("inputs", rows))
            return list(score.scored_rows(self._decoder.model, self._params, forests, mesh))

    def generate(self, prompts: Sequence[Any], **keys: Any) -> list[dict[str, Any]]:
        """Returns the answers to prompts, as `maxtext generate input_file=` does.

        The prompts are decoded together, and a prefix that they share is computed once. On a CPU
        the first call makes a second copy of the weights, in a layout that decodes faster.

        Args:
          prompts: Each is a text, a list of chat messages, a list of token ids, or a dict with one
            of `"prompt"`, `"messages"` and `"tokens"`.
          **keys: The keys for sampling, such as `max_new_tokens`, `use_chat_template` and
            `decode_sampling_strategy`. They hold for this call. Draws depend only on
            `init_weights_seed` and the prompt's place in the list, so change the seed for others.

        Returns:
          A dict for each answer, in the order of the prompts. It has the text in `"completion"`,
          with `"completion_tokens"`, `"logprobs"` and `"finish_reason"`. It also has the prompt's
          own fields. One that has such a name gets the prefix `input_`.
        """
        if not (rows := [_as_row(own, "prompt") for own in _listed("prompts", prompts)]):
            return []
        with self._on_mesh() as mesh, self._with_keys(keys) as setup:
            given = PromptFile(setup, InMemory.of("prompts", rows), "prompts")
            setup.forgo_download_of_tokenizer()  # It is open by now, if a prompt has text.
            tokenizer = setup.tokenizer_for_text() if setup.config.stop_strings else setup.tokenizer
            context = generation.context_of_weights(setup, self._invocation.given)
            work = generation.Generation(setup.config, tokenizer, given.prompts, context)
            capacity = work.capacity(self._decoder, mesh, self._params)
            engine = work.engine(self._decoder, self._prepared(), capacity, setup.weights.origin)
            answers, texts = work.add_to(engine), collections.defaultdict[Answer, str](str)
            for grown in work.rounds(engine):
                for answer, text in grown:
                    texts[answer] += text
            generation.warn_of_untrained_positions(setup, answers)
            each, has_threads = setup.config.num_return_sequences, work.threads is not None
            lines = AnswerRows(given.rows, each, tokenizer is not None, has_threads)
            return [lines.line(answer, texts[answer]) for answer in answers]

    def export(self, output_dir: str | os.PathLike[str], **keys: Any) -> str:
        """Writes the model for transformers, PEFT or llama.cpp, as `maxtext export` does.

        It reads the stored weights again, so that the export has all of their precision.

        Args:
          output_dir: A new or empty folder.
          **keys: The keys of exporting, such as `export_format="peft"` or `export_dtype`.

        Returns:
          The folder's absolute path.
        """
        if replaced := [key for key in _REPLACED if key in keys]:
            raise UserError(f"export takes no {replaced[0]}; it writes the model that was loaded")
        loaded = {key: x for key, x in self._keys.items() if key not in _KEYS_OF_A_CALL}
        # A run's folder may have a newer checkpoint by now.
        places = {"load_parameters_path": self._setup.weights.name, "output_dir": output_dir}
        arguments = Arguments.of(loaded | keys | places)
        command = commands.with_config()["export"]
        with calls.call(), calls.invoked(command, arguments.words, arguments.code) as invocation:
            export.export(invocation)
        return storage.absolute(invocation.config.output_dir)

    @contextlib.contextmanager
    def _on_mesh(self) -> Iterator[Mesh]:
        c = self._setup.config.model_copy(update={"skip_jax_distributed_system": True})
        with calls.call(), families.added(self._invocation.job.families), cluster.supervised(True):
            console.start_logging(jax.process_index() == 0)
            with devices.on_mesh(c) as mesh:
                yield mesh

    @contextlib.contextmanager
    def _with_keys(self, keys: Mapping[str, Any]) -> Iterator[Setup]:
        """Yields the setup, with other values of the sampling keys until the context ends."""
        setup, changes = self._setup, loader.typed_keys(Arguments.of(keys).words)
        if others := [key for key in keys if key not in _KEYS_OF_A_CALL]:
            raise UserError(
                f"generate takes no {others[0]}; give that to LanguageModel. A call takes "
                + ", ".join(_KEYS_OF_A_CALL)
            )
        if changes.get(_STRATEGY) not in (None, getattr(setup.config, _STRATEGY)):
            changes = {key: getattr(loader.defaults(), key) for key in _OF_A_STRATEGY} | changes
        before = {key: getattr(setup.config, key) for key in changes}
        setup.config = setup.config.model_copy(update=changes)
        for key, reason in rules.idle_keys(setup.config).items():
            if key in changes:
                log.info(f"Unused, as {reason}: {key}")
        try:
            yield setup
        finally:
            setup.config = setup.config.model_copy(update=before)

    def _prepared(self) -> Weights:
        """Returns the weights for decoding. Only a CPU spends memory on a faster layout."""
        if self._decoding_weights is None:
            copies = matmul.on_single_cpu()
            params = jax.tree.map(jnp.copy, self._params) if copies else self._params
            self._decoding_weights = self._decoder.prepare(params, donate=copies)
        return self._decoding_weights


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise UserError(f"{name} must be a list, even of one item, not {shorten(values)}")
    is_table = hasattr(values, "columns")  # A DataFrame would yield the names of its columns.
    table = as_table(name, values) if is_table else None
    values = values if table is None else table
    return values.to_pylist() if hasattr(values, "to_pylist") else list(values)


def _as_row(value: Any, text_column: str) -> Any:
    """Returns an input as a row of the command's input_file."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, str):
        return {text_column: value}
    is_chat = isinstance(value, Sequence) and any(isinstance(own, Mapping) for own in value)
    return {"messages" if is_chat else "tokens": value}
