"""`maxtext export`: writes a model in another program's format, with a model card.

Each `export_format` is one module here, and a row of `FORMATS`.
"""

import logging
import pkgutil
from collections.abc import Callable

from jax.sharding import Mesh

from maxtext.checkpoints.huggingface import output
from maxtext.checkpoints.huggingface.write import write_file
from maxtext.commands.export import card
from maxtext.commands.export.contents import Contents
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.builders import devices
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup

# Each function takes the `Setup` and the mesh, and returns the export's `Contents`. They are named,
# not imported, as a format may need an extra.
FORMATS = {
    "huggingface": "maxtext.commands.export.huggingface:prepare",
    "peft": "maxtext.commands.export.peft:prepare",
    "gguf": "maxtext.commands.export.gguf:prepare",
}
log = logging.getLogger(__name__)


def export(invocation: Invocation) -> None:
    """Writes the weights, their settings and their card into output_dir: all of them, or none."""
    invocation.config.require("export", "load_parameters_path", "output_dir")
    prepare = _format(invocation.config.export_format)
    setup = Setup.for_weights(invocation.config)
    folder = storage.absolute(setup.config.output_dir)
    with devices.on_mesh(setup.config, cpu_is_enough=True) as mesh, output.reserved(folder):
        contents = prepare(setup, mesh)
        files = {card.FILE: card.model_card(setup, contents), **contents.files}
        with output.writing(folder, [*contents.weight_files, *files]):
            contents.write_weights(folder)
            for name, content in files.items():
                write_file(folder, name, content)
    log.info("Wrote %s to %s", contents.summary, folder)


def _format(name: str) -> Callable[[Setup, Mesh], Contents]:
    try:
        return pkgutil.resolve_name(FORMATS[name])
    except ModuleNotFoundError as error:
        if error.name != name:  # An extra, and its package, have the format's name.
            raise
        raise UserError(
            f"export_format={name} needs the `{name}` extra: run `pip install '.[{name}]'` in the "
            "project's folder"
        ) from None
