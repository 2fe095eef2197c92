"""Runs lm-evaluation-harness on our model. Importing this needs the `eval` extra."""

import contextlib
import functools
import logging
import os
import random
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import datasets
import lm_eval.api.task
import numpy as np
from jax.sharding import Mesh
from lm_eval import defaults, evaluator, utils
from tqdm import tqdm

from maxtext.commands.evaluate import answers, task_files
from maxtext.commands.evaluate.harness import Harnessed
from maxtext.configs import loader, schema
from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import EXPECTED, UserError
from maxtext.jobs import generation
from maxtext.jobs.setup import Setup
from maxtext.reporting import console

# For the standard error of a perplexity or a BLEU. lm-eval's 100,000 take minutes in one process.
_RESAMPLES = 10_000
_GENERATING = "generate_until"  # A task's output_type.
_KEYS_OF_ANSWERS = "max_new_tokens", "stop_tokens", "max_num_seqs", "decode_weight_dtype"
_KEYS_THAT_ACT = "use_chat_template", "system_prompt", "sample_after_training", *_KEYS_OF_ANSWERS
log = logging.getLogger(__name__)


class Tasks:
    """The lm-eval tasks that the keys name.

    The constructor loads and checks them. Call it before loading weights, so that a mistake in a
    task is reported early.
    """

    def __init__(self, setup: Setup, given: Collection[str]) -> None:
        """`given` are the keys that the user has set."""
        self._setup, self._tokenizer = setup, _tokenizer(setup)
        c, self._context = setup.config, _context(setup, given)
        _refuse_drawing_keys(c)
        _set_up_lm_eval(c.hf_access_token)
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the results.
            self._loaded = task_files.load(c)
        for name, task in self._loaded["tasks"].items():
            _set_examples(name, task, c.num_fewshot)
        _note_unused_keys(c, kinds := _kinds(self._loaded["tasks"]))
        if _GENERATING not in kinds:  # Else the log would say that the weights are rounded.
            setup.config = c.model_copy(update={"decode_weight_dtype": ""})

    def run(self, mesh: Mesh) -> dict[str, Any]:
        """Returns lm-eval's results, with each question's responses, and what they depend on."""
        c, decoder = self._setup.config, generation.decoder_of_stored_weights(self._setup, mesh)
        model = Harnessed(self._setup, self._tokenizer, decoder, mesh, self._context)
        for name, task in self._loaded["tasks"].items():
            if task.get_config("output_type") == _GENERATING:
                settings = task.get_config("generation_kwargs") or {}
                model.room_for_a_prompt(name, answers.style(name, settings, c.max_new_tokens))
        with contextlib.redirect_stdout(sys.stderr), _blaming_tasks(self._loaded["tasks"]):
            results = evaluator.evaluate(
                model,
                self._loaded,
                limit=c.task_limit or None,
                bootstrap_iters=_RESAMPLES,
                system_instruction=c.system_prompt or None,
                apply_chat_template=c.use_chat_template,
                fewshot_as_multiturn=c.use_chat_template,
            )
        log.info(f"The model took {model.seconds:.1f} s for the requests")
        if c.task_limit:
            log.warning(f"task_limit={c.task_limit}: these scores are not those of whole tasks")
        keys = ["load_parameters_path", "lora.lora_restore_path", "use_chat_template"]
        keys += ["system_prompt", *schema.Tasks.model_fields]
        about = {key: getattr(c, key) for key in keys} | {"dtype": decoder.model.config.dtype}
        about |= {"context": self._context, "request_seconds": model.seconds}
        samples = {name: list(map(_brief, own)) for name, own in results.pop("samples").items()}
        return results | {"samples": samples, "lm_eval_version": lm_eval.__version__, "eval": about}


def tables(results: Mapping[str, Any]) -> str:
    """Returns lm-eval's table of the tasks, and that of any groups, in Markdown."""
    columns = [column for column in ("results", "groups") if column in results]
    return "\n".join(utils.make_table(results, column) for column in columns)


def _tokenizer(setup: Setup) -> Tokenizer:
    if (tokenizer := setup.tokenizer_for_text()) is None:
        raise UserError("tasks need a tokenizer: set tokenizer_type and tokenizer_path")
    if setup.config.use_chat_template and not tokenizer.template:
        raise UserError("use_chat_template needs a template; set chat_template_path")
    return tokenizer


def _context(setup: Setup, given: Collection[str]) -> int:
    """Returns max_target_length if it is given, and else what the weights were trained on."""
    c = setup.config
    trained = 0 if "max_target_length" in given else setup.weights.longest_position(0)
    context = trained or c.max_target_length
    return min(context, c.trainable_position_size) if c.trainable_position_size > 0 else context


def _refuse_drawing_keys(c: Config) -> None:
    """Raises UserError for a key of `generate` that tasks would ignore.

    A training config may set such keys for sample_after_training, and then they are let through.
    """
    changed = [] if c.sample_after_training else loader.changed_names(c, schema.Generating)
    for key in (key for key in changed if key not in _KEYS_THAT_ACT):
        raise UserError(
            f"{key} does not apply to tasks, which bring their own prompts and generation_kwargs; "
            "remove it"
        )


def _kinds(tasks: Mapping[str, Any]) -> set[str]:
    return {task.get_config("output_type") for task in tasks.values()}


def _note_unused_keys(c: Config, kinds: set[str]) -> None:
    """Logs the keys that act only on generation, if some task does not generate.

    Otherwise the scores of unquantised weights could be taken for those of
    decode_weight_dtype=int8.
    """
    unused = [key for key in loader.changed_names(c, schema.Generating) if key in _KEYS_OF_ANSWERS]
    if unused and kinds != {_GENERATING}:
        log.info(f"Unused in tasks that do not generate: {', '.join(unused)}")


def _set_examples(name: str, task: Any, wanted: int | None) -> None:
    """Sets a task's number of examples. As in lm-eval, one that says 0 is never given any."""
    own = task.get_config("num_fewshot")
    if own == 0 and wanted:
        log.warning(f"num_fewshot={wanted} does not apply to {name}, which is defined to have none")
    else:
        task.set_config(key="num_fewshot", value=(own or 0) if wanted is None else wanted)
    task.set_fewshot_seed(seed=defaults.DEFAULT_OTHER_SEED)


def _brief(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a question's responses and scores, without its prompts, which would fill the file."""
    kept = "doc_id", "target", "filter", "resps", "filtered_resps", *sample["metrics"]
    return {name: sample[name] for name in kept}


@contextlib.contextmanager
def _blaming_tasks(tasks: Mapping[str, Any]) -> Iterator[None]:
    """Turns an exception from a task's prompts or metrics into a UserError that names the task.

    An exception from inside our model is raised as it is.
    """
    try:
        yield
    except EXPECTED:
        raise
    except Exception as error:
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(isinstance(own, Harnessed) for own in owners):
            raise
        names = [name for name, task in tasks.items() if any(task is own for own in owners)]
        raise UserError(
            f"tasks: lm-eval cannot run {', '.join(names or tasks)[:200]}: "
            f"{task_files.cause(error)}. Check its YAML file, its data and num_fewshot"
        ) from None


class _Relay(logging.Handler):
    """Logs lm-eval's warnings as ours, each once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen = set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            log.warning("lm-eval: %s", message)


def _set_up_lm_eval(hub_token: str) -> None:
    """Keeps lm-eval from forking and from reporting to the hub, and its output in our style."""
    os.environ["DISABLE_MULTIPROC"] = "1"  # A fork of a process with JAX's threads can hang.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would count even a local file's loads.
    if hub_token:  # A task has no setting for it.
        os.environ["HF_TOKEN"] = hub_token
    theirs = logging.getLogger("lm_eval")
    theirs.handlers, theirs.propagate = [_Relay()], False
    lm_eval.api.task.tqdm = functools.partial(tqdm, leave=False, disable=not console.on_terminal())
    if not console.on_terminal():
        datasets.disable_progress_bars()
    # Its own seeds, so that a task draws what it draws under lm-eval's command.
    random.seed(defaults.DEFAULT_RANDOM_SEED)
    np.random.seed(defaults.DEFAULT_OTHER_SEED)
