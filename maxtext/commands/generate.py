"""`maxtext generate`: continues a prompt or answers a user's turn, or each row of a file."""

import logging

from maxtext.commands.generate_file import answer_file
from maxtext.configs import loader
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.jobs import generation
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.prompts import prompt_of_the_key
from maxtext.jobs.definition import Invocation
from maxtext.jobs.generation import Generation
from maxtext.jobs.setup import Setup

log = logging.getLogger(__name__)


def generate(invocation: Invocation) -> None:
    """Prints the answer to `prompt` as it comes, or writes those to input_file in output_file."""
    config = invocation.config
    config.require("generate", "load_parameters_path")
    if config.input_file or config.output_file:
        config.require("generate", "input_file", "output_file")
        if "prompt" in loader.changed_names(config, Config):
            raise UserError("prompt and input_file both say what to continue; remove one")
        answer_file(Setup.for_weights(config), invocation.given)
    else:
        if config.overwrite_output:
            log.info("Unused, as there is no output_file: overwrite_output")
        _answer_the_key(Setup.for_weights(config))


def _answer_the_key(setup: Setup) -> None:
    tokenizer = setup.tokenizer_for_text()
    prompt = prompt_of_the_key(setup.config, tokenizer)
    # The key has always been answered at any length, so no context is given, and it only warns.
    work = Generation(setup.config, tokenizer, [prompt])
    if is_too_long := 0 < (context := setup.weights.longest_position(0)) < len(prompt.tokens):
        log.warning(
            f"The prompt has {len(prompt.tokens):,} tokens, and the model's context is "
            f"{context:,}. It is read whole, but the answer may be poor; shorten it"
        )
    with devices.on_mesh(setup.config) as mesh:
        decoder = generation.decoder_of_stored_weights(setup, mesh)
        model = decoder.model
        capacity = work.capacity(decoder, mesh, model.abstract_params(mesh))
        weights = decoder.prepare(setup.load_parameters(model, mesh), donate=True)
        engine = work.engine(decoder, weights, capacity, setup.weights.origin)
        answers = work.print_answers(engine)
    if not is_too_long:
        generation.warn_of_untrained_positions(setup, answers)
    work.log_summary(engine, answers)
