"""`maxtext generate`: continues a prompt or answers a user's turn, or each row of a file."""

import collections
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from maxtext.commands import row_files
from maxtext.commands.prompt_file import PromptFile
from maxtext.configs import loader
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.inference.engine import Engine
from maxtext.inference.requests import Answer
from maxtext.jobs.builders import devices, generation
from maxtext.jobs.builders.generation import Generation
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.reporting import console

log = logging.getLogger(__name__)


def generate(invocation: Invocation) -> None:
    """Prints the answer to `prompt` as it comes, or writes those to input_file in output_file."""
    config = invocation.config
    config.require("generate", "load_parameters_path")
    if has_file := bool(config.input_file or config.output_file):
        config.require("generate", "input_file", "output_file")
        if "prompt" in loader.changed_names(config, Config):
            raise UserError("prompt and input_file both say what to continue; remove one")
    setup = Setup.for_weights(config)
    if has_file:
        output, file = row_files.checked_output(config), PromptFile(setup)
        prompts, context = file.prompts, _context(setup)
        setup.forgo_download_of_tokenizer()  # It is open by now, if a row has text.
        tokenizer = setup.tokenizer_for_text() if config.stop_strings else setup.tokenizer
    else:
        tokenizer = setup.tokenizer_for_text()
        prompts = [generation.prompt_of_the_key(setup.config, tokenizer)]
        context = None  # The key has always been answered at any length. A warning follows.
    work = Generation(setup.config, tokenizer, prompts, context)
    with devices.on_mesh(setup.config) as mesh:
        decoder = generation.decoder_of_stored_weights(setup, mesh)
        model = decoder.model
        capacity = work.capacity(decoder, mesh, model.abstract_params(mesh))
        weights = decoder.prepare(setup.load_parameters(model, mesh), donate=True)
        engine = Engine(decoder, weights, capacity, work.drawing(setup.weights.origin))
        if has_file:
            answers, texts = _run_with_progress(work, engine)
            row_files.write(output, _output_rows(file.rows, answers, texts if tokenizer else None))
        else:
            answers = work.print_answers(engine)
    _warn_of_untrained_positions(setup, answers)
    work.log_summary(engine, answers)


def _context(setup: Setup) -> int | None:
    """Returns the longest prompt that a Hugging Face model, or a fine-tune of one, is made for.

    A model of our own states no such limit, unless its positions are learned.
    """
    if not setup.weights.origin.get("max_position_embeddings"):
        return None
    is_set = "max_target_length" in loader.changed_names(setup.config, Config)
    return max(setup.weights.longest_position(0), setup.config.max_target_length if is_set else 0)


def _warn_of_untrained_positions(setup: Setup, answers: Sequence[Answer]) -> None:
    trained = setup.weights.longest_position(0)
    count = sum(len(own.request.prompt) + len(own.tokens) - 1 > trained for own in answers)
    if trained and count:
        log.warning(
            f"{count:,} of {len(answers):,} answers went past the {trained:,} positions that the "
            "model was trained on, where its text may be poor"
        )


def _run_with_progress(work: Generation, engine: Engine) -> tuple[list[Answer], dict[Answer, str]]:
    answers, texts, done = work.add_to(engine), collections.defaultdict[Answer, str](str), 0
    with console.progress("Generating") as show:
        for answer, text in work.run(engine, streams=False):
            texts[answer] += text
            done += answer.finish_reason is not None
            show(done / len(answers))
    return answers, texts


def _output_rows(
    rows: Sequence[dict[str, Any]], answers: Sequence[Answer], texts: Mapping[Answer, str] | None
) -> Iterator[dict[str, Any]]:
    """Yields each answer after the columns of its row. One that has a name of ours is renamed."""
    renamed: dict[str, str] = {}
    for answer in answers:
        ours: dict[str, Any] = {"answer_index": answer.number} if answer.request.answers > 1 else {}
        if texts is not None:
            ours["completion"] = texts[answer]
        ours["completion_tokens"], ours["logprobs"] = answer.tokens, answer.logprobs
        ours["finish_reason"] = answer.finish_reason
        row = dict(rows[answer.request_number])
        for name in [name for name in row if name in ours]:
            other = name
            while other in row:
                other = f"input_{other}"
            row[other], renamed[name] = row.pop(name), other
        yield row | ours
    for name, other in renamed.items():
        log.info(f'The column "{name}" of input_file is "{other}" in output_file')
