"""`maxtext generate`: continues a prompt, or answers a user's turn."""

from maxtext.inference.text import stop_tokens
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.generation import make_request
from maxtext.jobs.builders.model import build_model
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup


def generate(invocation: Invocation) -> None:
    """Prints the model's text as it comes."""
    invocation.config.require("generate", "load_parameters_path")
    setup = Setup.for_weights(invocation.config)
    tokenizer = setup.tokenizer_for_text()
    request = make_request(setup.config, tokenizer)
    stops = stop_tokens(setup.weights.origin, request.tokenizer)
    with devices.on_mesh(setup.config) as mesh:
        model = build_model(setup.config, mesh)
        request.print_answer(model, setup.load_parameters(model, mesh), stops)
