"""Rules for compile_xla_flags and compile_topology."""

from collections.abc import Iterator

from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.runtime import compiler_options, topology


def obstacles_to_a_model(c: Config) -> Iterator[str]:
    """Yields what is wrong with compile_topology."""
    try:
        if c.compile_topology:
            topology.parse(c.compile_topology, abs(c.compile_topology_num_slices))
    except UserError as error:
        yield str(error)


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Yields what is wrong with compile_xla_flags."""
    try:
        options = compiler_options.parse(c.compile_xla_flags)
    except UserError as error:
        yield str(error)
        return
    for name, needed in compiler_options.DETERMINISTIC.items() if c.deterministic else ():
        value, meaning = options.get(name, needed), compiler_options.BOOLEANS
        if meaning.get(value.lower()) != meaning[needed]:
            yield (
                f"deterministic=True needs --{name}={needed}, but compile_xla_flags gives it "
                f"{value}; remove one of them"
            )


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses absent hardware, on which nothing can run."""
    if c.compile_topology:
        yield "compile_topology is for `maxtext plan`; remove it to run here"


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the count of slices, if there is no topology for it to count."""
    return (
        {} if c.compile_topology else {"compile_topology_num_slices": "compile_topology is empty"}
    )
