"""Options for the compiler of one program, from text such as "--xla_a=1 --xla_b=true".

Unlike a flag in XLA_FLAGS, an option that the compiler does not know is an error that can be
caught.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from maxtext.errors import UserError, shorten

if TYPE_CHECKING:
    from jax.sharding import Mesh

Options = Mapping[str, str | bool]
# What makes a GPU's results the same in every run.
DETERMINISTIC = {
    "xla_gpu_exclude_nondeterministic_ops": "true",  # No atomic sums, in cuDNN's attention either.
    "xla_gpu_autotune_level": "0",  # Kernels chosen by timing differ from one start to the next.
    "xla_gpu_enable_triton_gemm": "false",  # The first leaves Triton's matmuls without a kernel.
}
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def parse(text: str) -> dict[str, str]:
    """Returns the values by name, without loading JAX. Raises UserError for a malformed option.

    Scripts spread the text over lines, and leave their backslashes and inner quotes in it.
    """
    options: dict[str, str] = {}
    for word in text.replace("\\", " ").split():
        if not (match := re.fullmatch(r"""--(\w+)=(['"]?)(.*)\2""", word, re.ASCII)):
            raise UserError(
                f"compile_xla_flags: {shorten(word)} is not --name=value. Write each option so, "
                "a switch as --name=true, with spaces between them and quotes around them all"
            )
        name, value = match[1], match[3]
        if options.setdefault(name, value) != value:
            raise UserError(f"compile_xla_flags gives --{name} two values; keep one of them")
    return options


def accepted(text: str, mesh: "Mesh") -> Options:
    """Returns the options as the mesh's compiler takes them, by trying them on a tiny program.

    Raises:
      UserError: with every option that it refuses.
    """
    given = parse(text)
    options: dict[str, str | bool] = dict(given)
    if not options or not _complaint(options, mesh):
        return options
    complaints = []
    for name, value in given.items():
        complaint = _complaint({name: value}, mesh)
        # XLA's own switches take none of their usual spellings as text. libtpu's do.
        if "valid bool" in complaint and value.lower() in BOOLEANS:
            options[name] = BOOLEANS[value.lower()]
        elif complaint:
            complaints.append(f"--{name}={value} ({complaint})")
    if not complaints and (complaint := _complaint(options, mesh)):
        complaints.append(f"these options together ({complaint})")
    if complaints:
        raise UserError(
            f"compile_xla_flags: the {mesh.devices.flat[0].platform.upper()}'s compiler does not "
            f"take {'; '.join(complaints)}. Correct or remove that: options differ between kinds "
            "of device, and between releases of JAX"
        )
    return options


def _complaint(options: Options, mesh: "Mesh") -> str:
    """Returns why the compiler refuses the options, or "" if it takes them."""
    import jax

    number = jax.ShapeDtypeStruct((), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    program = jax.jit(lambda x: x + 1).lower(number)
    try:
        program.compile(dict(options))
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0].removeprefix("INVALID_ARGUMENT: ").rstrip(".")
        return cause[:200] or type(error).__name__
    return ""
