"""`maxtext train`, which also prints the name of each program that XLA compiles."""

import sys

from jax._src import compiler

from maxtext.cli.main import run

_compile = compiler.backend_compile_and_load


def counting(backend, module, *arguments, **options):
    print(f"XLA compiles {module.operation.attributes['sym_name']}\n", end="", file=sys.stderr)
    return _compile(backend, module, *arguments, **options)


if __name__ == "__main__":
    compiler.backend_compile_and_load = counting
    run("train")
