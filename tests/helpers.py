"""Runs the product as a user does."""

import contextlib
import dataclasses
import io
import json
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from maxtext.cli.main import main
from maxtext.configs import loader
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import model_config
from maxtext.jobs.definition import Invocation
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.run_config import run_config
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model
from maxtext.parallel.mesh import AXES
from maxtext.run import runner

SIZE = [
    *("base_emb_dim=32", "base_mlp_dim=64", "base_num_decoder_layers=2", "head_dim=8"),
    *("base_num_query_heads=4", "base_num_kv_heads=2", "vocab_size=256", "max_target_length=32"),
]
TINY = [
    *SIZE,
    *("dtype=float32", "per_device_batch_size=1", "learning_rate=0.01", "steps=4"),
    *("dataset_type=synthetic", "tokenizer_type=bytes"),
]
DEEPSEEK = [  # Beside TINY.
    *("model_name=deepseek3-tiny", "base_num_kv_heads=4", "base_num_decoder_layers=3"),
    *("first_num_dense_layers=1", "num_experts=8", "num_experts_per_tok=2", "base_moe_mlp_dim=16"),
    *("n_routing_groups=4", "topk_routing_group=2", "q_lora_rank=24", "kv_lora_rank=16"),
    *("qk_nope_head_dim=12", "qk_rope_head_dim=8", "v_head_dim=10"),
]
HYBRID = [  # Beside TINY: a delta net, and then attention.
    *("model_name=qwen3-next-80b-a3b", "inhomogeneous_layer_cycle_interval=2", "num_experts=4"),
    *("num_experts_per_tok=2", "base_moe_mlp_dim=16", "gdn_num_key_heads=2", "gdn_key_head_dim=8"),
    *("gdn_num_value_heads=4", "gdn_value_head_dim=6", "partial_rotary_factor=0.5"),
]
APIS = {"nnx": ["enable_nnx=True"], "linen": ["enable_nnx=False"]}
MODULE = "maxtext.trainers.pre_train.train"


def slow(*values):
    """A case of `parametrize` that only repeats the others with another option."""
    return pytest.param(*values, marks=pytest.mark.slow)


def assets():
    return Path(os.environ["MAXTEXT_TEST_ASSETS"])


def content(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def config(*arguments):
    return loader.load([*TINY, *arguments]).config


def model(*arguments):
    return Model(model_config(config(*arguments)))


@contextlib.contextmanager
def job(*arguments):
    """Pre-training's job, with its mesh current."""
    keys = config(*arguments)
    with devices.on_mesh(keys, compile_only=True) as mesh:
        yield Pretraining().make_job(Setup(keys), mesh)


def train(definition, config, mesh):
    """Trains any definition of a job on a mesh, as its command would."""
    with jax.set_mesh(mesh):
        setup = Setup(config)
        job = definition.make_job(setup, mesh)
        runner.run(job, run_config(Invocation(config, definition), setup, job))
    return job


def random_params(model, mesh):
    """Unlike the initial ones, these have biases, norms and adapters that act."""
    rng = np.random.default_rng(1)

    def disturbed(path, x):
        noise = 0.05 * rng.standard_normal(x.shape)
        noise -= 5 * (path[-1].key == "A_log")  # Else no delta net's state would last.
        return jax.device_put((np.asarray(x, np.float32) + noise).astype(x.dtype), x.sharding)

    return jax.tree.map_with_path(disturbed, model.initial_params(3, mesh))


def logits(output):
    products = output.hidden @ (output.kernel.T if output.tied else output.kernel)
    return output.cap * jax.numpy.tanh(products / output.cap) if output.cap else products


def mesh(data=1, fsdp=1, tensor=1, context=1, fsdp_transpose=1, expert=1, pipeline=1, diloco=1):
    shape = diloco, data, pipeline, fsdp, fsdp_transpose, expert, context, tensor
    return jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), AXES)


@dataclasses.dataclass
class Rows:
    """A data set of these rows."""

    rows: list
    pack: Callable

    @property
    def count(self):
        return len(self.rows)

    def row(self, index):
        return self.rows[index]

    def identity(self):
        return {}


@dataclasses.dataclass
class Result:
    status: int
    out: str
    log: str

    def succeeded(self):
        assert self.status == 0, self.log
        return self

    def refusal(self):
        """The one message of a refused command."""
        return self.failure(status=2)

    def failure(self, status=1):
        """The one message of a command that could not go on."""
        assert self.status == status, self.log
        assert self.log.count("maxtext: error: ") == 1
        assert "Traceback" not in self.log
        return self.log.partition("maxtext: error: ")[2]


def maxtext(*arguments):
    """In this process, which saves starting JAX again."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        status = main(list(map(str, arguments)))
    return Result(status, out.getvalue(), log.getvalue())


@contextlib.contextmanager
def full_disk(room):
    """No file of this process can grow past `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def environment(**variables):
    """That of a new process which imports what this one does."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in variables.items()}


def start(*arguments, module="maxtext", cwd=None, **variables):
    """In a new process, with extra environment variables."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        out, log = process.communicate(timeout=280)
    finally:
        process.kill()
    return Result(process.returncode, out, log)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_ranks(ranks, count, *arguments, port=None, **options):
    """Some of the processes of a job, with one device each."""
    address = f"127.0.0.1:{port or free_port()}"
    shared = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_NUM_PROCESSES": count,
        "JAX_NUM_CPU_DEVICES": 1,
    }
    return [start(*arguments, JAX_PROCESS_ID=rank, **shared | options) for rank in ranks]


def finish_all(processes):
    with ThreadPoolExecutor(len(processes)) as readers:  # A full pipe would hold up them all.
        return list(readers.map(finish, processes))


@dataclasses.dataclass
class Run:
    """A run of the tiny model, which can be started again and again."""

    root: Path
    name: str = "run"

    @property
    def folder(self):
        return self.root / self.name

    def arguments(self, *extra):
        places = [f"base_output_directory={self.root}", f"metrics_file={self.folder}.jsonl"]
        return [*TINY, f"run_name={self.name}", *places, *extra]

    def attempt(self, *extra):
        return maxtext("train", *self.arguments(*extra))

    def train(self, *extra):
        self.log = self.attempt(*extra).succeeded().log
        return self

    def records(self):
        return list(map(json.loads, Path(f"{self.folder}.jsonl").read_text().splitlines()))

    def values(self, name="learning/loss"):
        return [record[name] for record in self.records() if name in record]

    def saved_steps(self):
        return sorted(int(p.name) for p in self.folder.glob("checkpoints/*") if p.name.isdigit())

    def items(self, step):
        return self.folder / "checkpoints" / str(step) / "items"
