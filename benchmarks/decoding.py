"""Times the inference engine on a real model, in turns with transformers and llama.cpp.

Each peer runs at the best of its settings, found in a short trial. The engine also runs on int8
weights, and on live ones, which lie as training has them.
"""

import dataclasses
import functools
import itertools
import json
import math
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from pydoc_data import topics
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import measure
from maxtext.configs import loader
from maxtext.data.text.tokenizers import CORES
from maxtext.inference.capacity import Capacity
from maxtext.inference.decoder import PAGE, Chunk, Decoder, Weights
from maxtext.inference.engine import Drawing, Engine
from maxtext.inference.requests import Request
from maxtext.inference.sampling import Sampler
from maxtext.jobs import generation
from maxtext.jobs.builders import devices
from maxtext.jobs.setup import Setup

_TRIAL_TOKENS = 8
_SCORED_ROWS, _SCORED_LENGTH = 16, 512


class Case(NamedTuple):
    """So many prompts of one length, each with so many answers of `new` tokens."""

    prompts: int
    length: int
    answers: int = 1
    new: int = 64

    @property
    def rows(self) -> int:
        """The answers that are decoded together."""
        return self.prompts * self.answers


CASES = {
    "One prompt of 32": Case(1, 32),
    "16 prompts of 32": Case(16, 32),
    "One answer to 1,024": Case(1, 1024, new=32),
    "8 answers to 1,024": Case(1, 1024, answers=8, new=32),
}


class Seconds(NamedTuple):
    """What a run takes until every answer has its first token, and for each step after that."""

    prompt: float
    step: float


Contender = Callable[[], Seconds]


@dataclasses.dataclass
class Ours:
    """The engine, on one set of weights. It keeps its last run's tokens and peak of pages."""

    decoder: Decoder
    weights: Weights
    tokens: list[list[int]] = dataclasses.field(default_factory=list)
    pages: int = 0

    def run(self, case: Case, prompts: list[list[int]]) -> Seconds:
        """Answers the prompts with a new engine, which has none of them cached."""
        requests = [Request(prompt, case.new, case.answers) for prompt in prompts]
        drawing = Drawing(Sampler(temperature=1 if case.answers > 1 else 0))
        started = time.perf_counter()
        capacity = Capacity.for_requests(requests, case.rows)
        engine = Engine(self.decoder, self.weights, capacity, drawing)
        answers = [answer for request in requests for answer in engine.add(request)]
        engine.advance(1)
        first = time.perf_counter()
        while engine.is_busy:
            engine.advance()
        step = (time.perf_counter() - first) / (case.new - 1)
        self.tokens, self.pages = [answer.tokens for answer in answers], engine.counts.peak_pages
        return Seconds(first - started, step)

    @property
    def weight_bytes(self) -> int:
        """The size of the weights. A tied head counts once."""
        return sum({id(x): x.nbytes for x in jax.tree.leaves(self.weights)}.values())

    def step_bytes(self, case: Case) -> float:
        """Returns what an average step must read: the weights, and each cached token once."""
        tokens = case.prompts * case.length + case.rows * case.new / 2
        return self.weight_bytes + tokens * self.decoder.cache_bytes(1, 1) / PAGE

    def perplexity(self, rows: np.ndarray) -> float:
        """Returns the perplexity of rows of tokens, on all but the first of each."""
        positions = np.arange(rows.shape[1], dtype=np.int32)
        pages = 1 + positions // PAGE

        @functools.partial(jax.jit, donate_argnames="cache")
        def score(weights: Weights, cache: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
            chunk = Chunk(tokens, positions, 0 * positions, pages, pages[:1])
            hidden, cache = self.decoder.prefill(weights, cache, chunk)
            logprobs = jax.nn.log_softmax(self.decoder.logits(weights, hidden))
            return -logprobs[positions[:-1], tokens[1:]].mean(), cache

        cache, losses = self.decoder.empty_cache(int(pages[-1]) + 1, 1), []
        for row in rows:
            loss, cache = score(self.weights, cache, row)
            losses.append(float(loss))
        return math.exp(statistics.mean(losses))


class Transformers:
    """Runs decoding_peer.py in another interpreter, so that we need not install transformers."""

    def __init__(self, python: str, arguments: Sequence[str]) -> None:
        self.version = ""
        if shutil.which(python):
            self._process: Any = measure.start_peer(python, "decoding_peer.py", arguments)
            self.version = self._reply().strip()
        print(f"transformers: {self.version or f'not installed for {python} (see --torch)'}")

    def generate(self, prompts: list[list[int]], count: int, dtype: str, cache: str) -> Any:
        """Returns the results of the peer's `generate`."""
        request = {"prompts": prompts, "count": count, "dtype": dtype, "cache": cache}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._reply())

    def _reply(self) -> str:
        return self._process.stdout.readline()

    def contenders(self, case: Case, prompts: list[list[int]]) -> dict[str, Contender]:
        """Returns transformers at its fastest settings.

        It is left out of the cases with long prompts, as it cannot share a prompt between answers.
        """

        def run(count: int, dtype: str, cache: str) -> Seconds:
            return Seconds(*self.generate(prompts, count, dtype, cache)["seconds"])

        if not self.version or case.length > PAGE:
            return {}
        settings = itertools.product(["float32", "bfloat16"], ["dynamic", "static"])
        dtype, cache = fastest(run, settings, case)
        name = f"transformers, {dtype}, {cache} cache"
        return {name: functools.partial(run, case.new, dtype, cache)}


def llama_cpp(program: Path, model: Path, case: Case) -> dict[str, Contender]:
    """Returns llama.cpp's benchmark at its best. It feeds one row random tokens, and draws none."""

    def run(count: int, flash: str) -> Seconds:
        options = f"-t {CORES} -c 512 -fa {flash} --output-format jsonl"
        options += f" -npp {case.length} -ntg {count - 1} -npl 1"
        command = [str(program), "-m", str(model), *options.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        (line,) = (x for x in (done.stdout + done.stderr).splitlines() if '"t_tg"' in x)
        result = json.loads(line[line.index("{") :])
        return Seconds(result["t_pp"], result["t_tg"] / (count - 1))

    (flash,) = fastest(run, [("on",), ("off",)], case)
    return {f"llama.cpp, f16, flash attention {flash}": functools.partial(run, case.new, flash)}


def fastest(run: Callable[..., Seconds], settings: Iterable[tuple], case: Case) -> tuple:
    """Returns the settings with which `run(count, *settings)` should end the case soonest."""
    return min(settings, key=lambda own: total(run(_TRIAL_TOKENS, *own), case))


def total(seconds: Seconds, case: Case) -> float:
    """Returns the seconds of a whole run."""
    return seconds.prompt + seconds.step * (case.new - 1)


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Seconds]:
    """Returns each one's medians. They take turns, so a machine that drifts is fair to all."""
    runs: dict[str, list[Seconds]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.05)  # Lets the previous contender's threads stop spinning.
            runs[name].append(run())
    return {name: Seconds(*np.median(own, axis=0)) for name, own in runs.items()}


def bandwidth(size: int) -> dict[str, Contender]:
    """Returns a probe of the seconds to read a byte of memory. It is absent outside Bazel."""
    command = [str(measure.HERE / "memory_bandwidth"), str(size), str(CORES)]
    probe = {"byte": lambda: Seconds(0, 1e-9 / float(subprocess.check_output(command)))}
    return probe if Path(command[0]).exists() else {}


def table(
    case: Case, results: dict[str, Seconds], ours: Mapping[str, Ours]
) -> list[dict[str, str]]:
    """Returns a row for each contender, with its times as multiples of ours."""
    byte, base, rows = results.pop("byte", None), results["ours"], []
    for name, own in results.items():
        whole = total(own, case)
        row = {
            "": name,
            "First token": f"{own.prompt:.3f} s",
            "Step": f"{own.step * 1e3:.1f} ms ({own.step / base.step:.2f}x)",
            "Whole": f"{whole:.2f} s ({whole / total(base, case):.2f}x)",
            "Tokens/s in steps": f"{case.rows / own.step:.0f}",
        }
        if name in ours:
            row["Pages"] = str(ours[name].pages)
        if name in ours and byte:
            share = ours[name].step_bytes(case) * byte.step / own.step
            row["Of bandwidth"] = f"{share:.0%} of {1e-9 / byte.step:.0f} GB/s"
        rows.append(row)
    return rows


def rows_of_text(setup: Setup, file: Path | None, count: int, length: int) -> np.ndarray:
    """Returns [count, length] tokens from the start of a file, or else of Python's manual."""
    tokenizer = setup.tokenizer_for_text()
    assert tokenizer
    text = file.read_text() if file else "\n".join(topics.topics.values())
    tokens = tokenizer.encode_marked([text[: 16 * count * length]])[0]
    if len(tokens) < count * length:
        raise SystemExit(f"--text needs at least {count * length:,} tokens")
    return np.array(tokens[: count * length], np.int32).reshape(count, length)


def main() -> None:
    """Prints a table for each case, and then the perplexities."""
    parser = measure.parser(__doc__)
    parser.add_argument("--model", default=measure.DEFAULT_MODEL, help="a Llama")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--text", type=Path, help="plain text, for the prompts and the perplexity")
    parser.set_defaults(rounds=3)
    options = parser.parse_args()
    measure.describe_machine()
    keys = [f"load_parameters_path={options.model}", "dtype=float32"]
    setup, seconds = Setup.for_weights(loader.load(keys).config), {}
    with tempfile.TemporaryDirectory() as folder, devices.on_mesh(setup.config) as mesh:
        gguf = Path(folder, "model.gguf")
        peer = Transformers(options.torch, [options.model, *([str(gguf)] if options.llama else [])])
        if not gguf.exists():
            print("llama.cpp: not run. It needs --llama, and transformers and gguf for --torch")
        decoder = generation.decoder_of_stored_weights(setup, mesh)
        int8, params = Decoder(decoder.model, int8=True), setup.load_parameters(decoder.model, mesh)
        ours = {
            "ours": Ours(decoder, decoder.prepare(jax.tree.map(jax.numpy.copy, params), True)),
            "ours, int8": Ours(int8, int8.prepare(params)),
            "ours, live weights": Ours(decoder, decoder.prepare(params)),
        }
        for title, case in CASES.items():
            if options.only not in title:
                continue
            prompts = rows_of_text(setup, options.text, case.prompts, case.length).tolist()
            contenders: dict[str, Contender] = {}
            for name, own in ours.items():
                contenders[name] = functools.partial(own.run, case, prompts)
                contenders[name]()  # Compiles.
            contenders |= peer.contenders(case, prompts) | bandwidth(ours["ours"].weight_bytes)
            if gguf.exists() and case.rows == 1 and case.length <= PAGE:
                contenders |= llama_cpp(options.llama / "llama-batched-bench", gguf, case)
            seconds[title] = race(contenders, options.rounds)
            print(f"\n{title} tokens, and {case.new} new ones")
            measure.print_table(table(case, dict(seconds[title]), ours))
            if peer.version and case.rows == 1:
                theirs = peer.generate(prompts, case.new, "float32", "dynamic")["tokens"]
                print(f"The tokens equal transformers' in float32: {theirs == ours['ours'].tokens}")
        if options.only in "Perplexity":
            rows = rows_of_text(setup, options.text, _SCORED_ROWS, _SCORED_LENGTH)
            print(f"\nPerplexity on {_SCORED_ROWS} x {_SCORED_LENGTH} tokens")
            for name in "ours", "ours, int8":
                own = ours[name]
                print(f"{name}: {own.perplexity(rows):.3f}, with {own.weight_bytes / 1e6:.0f} MB")
    measure.write_json(options.json, seconds)


if __name__ == "__main__":
    main()
