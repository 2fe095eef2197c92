"""`maxtext generate input_file=`: answers the rows that output_file still lacks."""

import collections
import contextlib
import json
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax

from maxtext.checkpoints.checksum import checksums
from maxtext.commands import row_files
from maxtext.commands.answer_file import AnswerFile
from maxtext.commands.answer_rows import AnswerRows, digest
from maxtext.commands.prompt_file import PromptFile
from maxtext.configs import schema
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import Stopped
from maxtext.inference.engine import Drawing
from maxtext.inference.requests import Answer
from maxtext.inference.threads import AnyEngine
from maxtext.jobs import generation
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import compute_dtype
from maxtext.jobs.generation import Generation
from maxtext.jobs.setup import Setup
from maxtext.models.weights import Tree
from maxtext.reporting import console
from maxtext.runtime import cluster
from maxtext.training.stop_signals import StopSignals

# Beside the model's own keys, these decide the answers. The mesh and max_num_seqs do not.
_DECIDING_KEYS = (
    *("use_chat_template", "system_prompt", "max_new_tokens", "num_return_sequences"),
    *("decode_sampling_strategy", "decode_sampling_temperature", "decode_sampling_top_k"),
    *("decode_sampling_nucleus_p", "stop_strings", "decode_weight_dtype", "quantization"),
    *("logits_dot_in_fp32", "matmul_precision", "scan_layers"),
)
_SECONDS_BETWEEN_PLAIN_LINES = 10
log = logging.getLogger(__name__)


def answer_file(setup: Setup, given: Collection[str]) -> None:
    """Writes the answers to input_file's rows in output_file, after any that it has."""
    output = row_files.checked_output(setup.config)
    prompts = PromptFile(setup, row_files.find_input(setup.config))
    setup.forgo_download_of_tokenizer()  # It is open by now, if a row has text.
    tokenizer = setup.tokenizer_for_text() if setup.config.stop_strings else setup.tokenizer
    c = setup.config
    work = Generation(c, tokenizer, prompts.prompts, generation.context_of_weights(setup, given))
    drawing = work.drawing(setup.weights.origin)
    has_text, has_threads = tokenizer is not None, work.threads is not None
    rows = AnswerRows(prompts.rows, c.num_return_sequences, has_text, has_threads)
    with devices.on_mesh(c) as mesh, contextlib.ExitStack() as cleanup:
        file = None
        if jax.process_index() == 0:  # The others may not see its disk.
            file = AnswerFile(output, rows, c.overwrite_output)
            cleanup.callback(file.close)
            file.require(_facts(setup, prompts, tokenizer, drawing))
        decoder = generation.decoder_of_stored_weights(setup, mesh)
        capacity = work.capacity(decoder, mesh, decoder.model.abstract_params(mesh))
        params = setup.load_parameters(decoder.model, mesh)
        weights_digest = _digest_of_weights(params)
        if file:
            file.require({"weights": weights_digest})
            file.log_start()
        done = int(cluster.gather(file.done if file else 0)[0, 0])
        if done == rows.count:
            return
        weights = decoder.prepare(params, donate=True)
        engine = work.engine(decoder, weights, capacity, setup.weights.origin)
        del params
        answers = work.add_to(engine, skipped=done)
        _write_in_order(work, engine, answers, rows, file)
    log.info(f"{output} has all {rows.count:,} answers")
    generation.warn_of_untrained_positions(setup, answers)
    work.log_summary(engine, answers)


def _write_in_order(
    work: Generation,
    engine: AnyEngine,
    answers: Sequence[Answer],
    rows: AnswerRows,
    file: AnswerFile | None,
) -> None:
    """Runs the engine, and writes each answer as soon as it and those before it have ended."""
    unwritten, texts = collections.deque(answers), collections.defaultdict[Answer, str](str)
    signals, ended = StopSignals(save_seconds=0), 0
    with signals.installed(), _progress(rows.count, len(answers)) as show:
        for grown in work.rounds(engine):
            for answer, text in grown:
                texts[answer] += text
                ended += answer.finish_reason is not None
            ready = []
            while unwritten and unwritten[0].finish_reason:
                ready.append(rows.line(unwritten[0], texts.pop(unwritten.popleft())))
            if file and ready:
                file.add(ready)
            running = [answer for answer, _ in grown if not answer.finish_reason]
            show(ended, sum(len(own.tokens) / own.request.max_new_tokens for own in running))
            # Rounds differ too much in length to skip any poll, so each counts as a long step.
            number, _ = signals.after_step(seconds=2, has_state=True)
            if number and unwritten:
                raise Stopped(
                    number,
                    f"output_file has {rows.count - len(unwritten):,} of {rows.count:,} answers, "
                    "and the same command goes on from there",
                )


@contextlib.contextmanager
def _progress(total: int, to_do: int) -> Iterator[Callable[[int, float], None]]:
    """Yields `show(answers ended, the sum of the shares done of those that run)`."""
    started = last_line = time.monotonic()
    with console.progress_bar("Generating") as move_bar:

        def show(ended: int, running: float) -> None:
            nonlocal last_line
            share, now = (ended + running) / to_do, time.monotonic()
            note = f"{total - to_do + ended:,} of {total:,} answers"
            move_bar(share, note)
            if not console.on_terminal() and now - last_line > _SECONDS_BETWEEN_PLAIN_LINES:
                left = console.duration((now - started) * (1 / share - 1))
                log.info(f"Generating: {note}, about {left} left")
                last_line = now

        move_bar(0, f"{total - to_do:,} of {total:,} answers")
        yield show


def _facts(
    setup: Setup, prompts: PromptFile, tokenizer: Tokenizer | None, drawing: Drawing
) -> dict[str, Any]:
    """Returns all but the weights that decides the answers, with the likeliest causes first."""
    c, keys = setup.config, setup.config.public()
    facts = {"input": digest(prompts.rows)} | {name: keys[name] for name in _DECIDING_KEYS}
    facts["init_weights_seed"] = drawing.seed if drawing.sampler.temperature else None
    if c.parallel_threads:
        facts |= {name: keys[name] for name in ("fork_threads", "force_conclusion")}
    facts["dtype"] = compute_dtype(c)
    facts |= {name: keys[name] for name in schema.MODEL_KEYS}
    tokens = [prompt.tokens for prompt in prompts.prompts]
    facts["tokenizer"] = digest([tokenizer.fingerprint if tokenizer else None, tokens])
    facts["stop_tokens"] = sorted(drawing.stop_tokens)
    return json.loads(json.dumps(facts))  # As they are once stored.


def _digest_of_weights(params: Tree) -> str:
    """Returns a hash of the arrays, as a path may lead to other ones tomorrow. All must call it."""
    leaves = {f"{index:06}": leaf for index, leaf in enumerate(jax.tree.leaves(params))}
    return digest(checksums(leaves))
