"""Both passes of a gated delta net: beside transformers', on long rows, and on trees."""

import argparse
import functools
import multiprocessing
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import measure
from maxtext.cli import process
from maxtext.models.block import declared_weights
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.base import Context, LayerOptions
from maxtext.models.layers.delta_net import DeltaNetConfig
from maxtext.models.layers.dropout import Dropout
from maxtext.models.layers.norm import NormConfig
from maxtext_kernels import delta, masks

LENGTH, HEADS, SIZE, WIDTH = 4096, 16, 128, 2048
LONGER = 4096, 10_240, 20_480, 40_960
CONFIG = DeltaNetConfig(HEADS, HEADS, SIZE, SIZE, 4, NormConfig(1e-6))
RNG = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    """Returns random floats."""
    return RNG.standard_normal(shape, np.float32)


def forests() -> dict[str, np.ndarray]:
    """Returns the parents of some rows of LENGTH tokens, by name."""
    chain = np.arange(LENGTH) - 1
    group, trace, choices, comb = (chain.copy() for _ in range(4))
    group[500::450] = 499
    for start in range(300, LENGTH - 700, 700):  # The text after a block goes on from its fork.
        trace[start : start + 700 : 150] = start - 1
    choices[1000::9] = 999
    comb[LENGTH // 2 :] = np.arange(LENGTH // 2)[::-1]
    return {
        "chain": chain,
        "RL group: a prompt, and 8 answers": group,
        "5 nested forks of 5 threads": trace,
        "344 branches of 9 tokens": choices,
        "The worst: 2,048 nested forks": comb,
    }


def rule_timer(mask: np.ndarray, backend: str = "cpu") -> measure.Timer:
    """Returns a timer of the rule alone, on one row."""
    heads = normal(4, *mask.shape, HEADS, SIZE)
    heads /= np.linalg.norm(heads, axis=-1, keepdims=True)
    decays, rates = RNG.random((2, *mask.shape, HEADS), np.float32)
    tokens = delta.Tokens(heads[0], heads[1], heads[2], -0.1 * decays, rates)
    arguments = jax.device_put((tokens, mask, heads[3]))
    return measure.timer(lambda: _rule(backend, *arguments))


@functools.partial(jax.jit, static_argnums=0)
def _rule(backend: str, tokens: delta.Tokens, mask: jax.Array, d_out: jax.Array) -> Any:
    run = functools.partial(delta.delta_rule, forest=delta.Forest.of_mask(mask), backend=backend)
    out, backward = jax.vjp(run, tokens)
    return out, backward(d_out)


def layer_timer(mask: np.ndarray) -> measure.Timer:
    """Returns a timer of the whole layer, with its projections, on one row."""
    declared = declared_weights(CONFIG.build(WIDTH, LayerOptions()))
    params = jax.tree.map(lambda own: own.mean + own.std * normal(*own.shape), declared)
    arguments = jax.device_put((params, mask, *normal(2, *mask.shape, WIDTH)))
    return measure.timer(lambda: _layer(*arguments))


@jax.jit
def _layer(params: Any, mask: jax.Array, x: jax.Array, d_y: jax.Array) -> Any:
    def run(params: Any, x: jax.Array) -> jax.Array:
        layer = CONFIG.build(WIDTH, LayerOptions())
        nnx.update(layer, params)
        return layer(x, CONFIG.prepare(Context(mask, mask, mask > 0, Dropout(None, 0.0))))[0]

    y, backward = jax.vjp(run, params, x)
    return y, backward(d_y)


def beside_transformers(options: argparse.Namespace) -> dict[str, Any]:
    """Prints and returns the seconds of the rule and of the layer."""
    chain, rows, results = masks.causal(1, LENGTH), [], {}
    ours = {
        "The rule": (0, {"ours": rule_timer(chain), "ours, plain JAX": rule_timer(chain, "xla")}),
        "The layer": (WIDTH, {"ours": layer_timer(chain)}),
    }
    with measure.TorchPeer(options.torch, "delta_net") as torch:
        for name, (width, timers) in ours.items():
            theirs = torch.timers(length=LENGTH, heads=HEADS, size=SIZE, width=width)
            results[name] = measure.race(timers | theirs, options.rounds)
            cells = measure.cells(results[name], 0)
            rows.append({"": name} | {own: cells[own] for own in results[name]})
    measure.print_table(rows)
    return results


def on_trees(options: argparse.Namespace) -> dict[str, Any]:
    """Prints and returns the seconds of each forest."""
    own = {name: masks.tree(parents[None]) for name, parents in forests().items()}
    results = {
        part: measure.race({name: timer(mask) for name, mask in own.items()}, options.rounds)
        for part, timer in (("The rule", rule_timer), ("The layer", layer_timer))
    }

    def cell(seconds: dict[str, float], name: str) -> str:
        return f"{seconds[name]:.2f} s ({seconds[name] / seconds['chain']:.2f}x)"

    rows = [{"": name} | {part: cell(x, name) for part, x in results.items()} for name in own]
    measure.print_table(rows)
    return results


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _long_row(length: int, rounds: int) -> dict[str, float]:
    """Runs in a process of its own, as a peak of memory cannot be measured twice in one."""
    process.keep_freed_memory()
    with jax.set_mesh(measure.one_device()):
        layer_timer(masks.causal(1, 64))()  # The runtime, the compiler and the weights.
        before, chain = _resident_bytes("VmRSS"), masks.causal(1, length)
        (timer := layer_timer(chain))()
        memory = _resident_bytes("VmHWM") - before
        timers = {"The layer": timer, "The rule": rule_timer(chain)}
        return measure.race(timers, rounds) | {"bytes": memory}


def on_long_rows(options: argparse.Namespace) -> dict[str, Any]:
    """Prints and returns the seconds and the bytes at each length."""
    results, rows = {}, []
    for length in LONGER:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            own = results[str(length)] = pool.apply(_long_row, (length, min(options.rounds, 2)))
        row = {"Tokens": f"{length:,}"}
        for part in "The rule", "The layer":
            row[part] = f"{own[part]:.2f} s ({own[part] / length * 1e6:.0f} us a token)"
        size = f"{own['bytes'] / 1e9:.2f} GB ({own['bytes'] / length / 1e3:.0f} kB a token)"
        rows.append(row | {"The layer's memory": size})
    measure.print_table(rows)
    return results


def main() -> None:
    options = measure.parser(__doc__).parse_args()
    measure.describe_machine()
    cases = {"transformers": beside_transformers, "trees": on_trees, "lengths": on_long_rows}
    with jax.set_mesh(measure.one_device()):
        results = {name: run(options) for name, run in cases.items() if options.only in name}
    measure.write_json(options.json, results)


if __name__ == "__main__":
    main()
