"""Which GPUs a process sees and takes, and what it says when JAX cannot use them."""

import re
import subprocess
import sys

import jax
import pytest

from maxtext import _compat
from maxtext.errors import UserError
from maxtext.runtime import accelerators, cluster, cpu_fallback
from tests import helpers
from tests.runtime import machines
from tests.runtime.machines import set_variables, slurm_task


@pytest.fixture
def machine(tmp_path, monkeypatch):
    set_variables(monkeypatch, "")
    monkeypatch.setattr(accelerators, "_ROOT", tmp_path)
    monkeypatch.setattr(accelerators, "cuda_plugins", lambda: [13])
    return lambda **options: machines.make(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "variables", "gpus"),
    [
        ({}, "", 8),
        ({}, "CUDA_VISIBLE_DEVICES=4,5", 2),
        ({}, "CUDA_VISIBLE_DEVICES=GPU-8932f937,GPU-0d1f", 2),
        ({}, "CUDA_VISIBLE_DEVICES=0,-1,1", 1),
        ({}, "CUDA_VISIBLE_DEVICES=0,9,1", 1),
        ({}, "CUDA_VISIBLE_DEVICES=", 0),
        ({}, "CUDA_VISIBLE_DEVICES=NoDevFiles", 0),
        ({"denied": 6}, "", 2),
        ({"files": 0}, "", 8),
        ({"files": 1, "container": True}, "", 1),
        ({"files": 0, "container": True}, "", 0),
    ],
)
def test_the_gpus_that_a_process_sees(options, variables, gpus, machine, monkeypatch):
    machine(**options)
    set_variables(monkeypatch, variables)
    assert accelerators.visible() == accelerators.Accelerators(gpus, 8, "580.65.06")


@pytest.mark.parametrize(
    ("tasks", "gpus", "gpus_per_task"),
    [(1, 8, None), (8, 8, None), (2, 8, None), (2, 2, None), (8, 8, 1), (2, 8, 4), (2, 4, 2)],
)
def test_slurms_tasks_use_each_gpu_once(tasks, gpus, gpus_per_task, machine, monkeypatch):
    machine()
    used = []
    for task in range(tasks):
        set_variables(monkeypatch, slurm_task(1, task, 2, tasks, gpus, gpus_per_task))
        used += machines.taken(cluster.local_device_ids())
    assert used == list(range(gpus))


@pytest.mark.parametrize(("tasks", "is_wrapped"), [(1, False), (4, False), (8, False), (8, True)])
def test_open_mpis_tasks_use_each_gpu_once(tasks, is_wrapped, machine, monkeypatch):
    machine()
    used = []
    for task in range(tasks):
        ranks = {"RANK": task, "SIZE": 2 * tasks, "LOCAL_RANK": task, "LOCAL_SIZE": tasks}
        wrapper = {"CUDA_VISIBLE_DEVICES": task} if is_wrapped else {}
        set_variables(monkeypatch, {f"OMPI_COMM_WORLD_{k}": x for k, x in ranks.items()} | wrapper)
        used += machines.taken(cluster.local_device_ids())
    assert used == list(range(8))


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        (["0,1,2,3", "4,5,6,7"], "takes None"),
        (["0,1", "0,1"], "takes [{rank}]"),
        (["0", "0"], "cannot take"),
    ],
)
def test_open_mpis_tasks_compare_what_they_see(views, expected, tmp_path):
    program = """
import os, pathlib, sys, jax
from maxtext.runtime import accelerators, cluster
accelerators._ROOT, accelerators.cuda_plugins = pathlib.Path(sys.argv[1]), lambda: [13]
jax.config.update("jax_platforms", "")
def initialize(*_, local_device_ids, **__):
    print("takes", local_device_ids, file=sys.stderr, flush=True)
    cluster._watchdog.finish()
    os._exit(0)
jax.distributed.initialize = initialize
with cluster.supervised():
    cluster.connect(100, 0, {}, alone=False)
"""
    command = [sys.executable, "-c", program, machines.make(tmp_path)]
    job, tasks = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{helpers.free_port()}"}, []
    for rank, view in enumerate(views):
        ranks = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank, "LOCAL_SIZE": 2}
        own = {f"OMPI_COMM_WORLD_{k}": x for k, x in ranks.items()} | {"CUDA_VISIBLE_DEVICES": view}
        environment = helpers.environment(**job, **own)
        tasks.append(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
    for rank, result in enumerate(helpers.finish_all(tasks)):
        assert expected.format(rank=rank) in result.log


def test_a_task_reads_the_count_of_its_own_node(machine, monkeypatch):
    machine()
    set_variables(monkeypatch, slurm_task(2, 1, 3, 2) | {"SLURM_STEP_TASKS_PER_NODE": "8(x2),2"})
    assert cluster.local_device_ids() == [4, 5, 6, 7]


@pytest.mark.parametrize("tasks", [3, 16])
def test_gpus_that_do_not_divide_are_refused_unless_they_are_named(tasks, machine, monkeypatch):
    machine()
    set_variables(monkeypatch, slurm_task(0, 1, 2, tasks))
    with pytest.raises(UserError, match=f"the {tasks} tasks on this node cannot take equal parts"):
        cluster.local_device_ids()
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "2,3")
    assert cluster.local_device_ids() == [2, 3]


def test_a_job_on_cpus_may_have_any_number_of_tasks(machine, monkeypatch):
    machine()
    monkeypatch.setattr(accelerators, "cuda_plugins", list)
    set_variables(monkeypatch, slurm_task(0, 1, 2, 3))
    assert cluster.local_device_ids() == [1]


@pytest.fixture
def start(monkeypatch):
    """Starts the backend with no platform named. It is the CPU's."""

    def with_plugins(*plugins, **options):
        monkeypatch.setattr(accelerators, "cuda_plugins", lambda: list(plugins))
        with cpu_fallback.refused(**options):
            jax.devices()

    jax.devices()
    named = jax.config.jax_platforms
    jax.config.update("jax_platforms", "")
    yield with_plugins
    jax.config.update("jax_platforms", named)


@pytest.mark.parametrize(
    ("driver", "plugins", "message"),
    [
        ("580.65.06", [], "is missing. Run `pip install '.[cuda]'`"),
        ("550.54.15", [], "is missing. Run `pip install '.[cuda12]'`"),
        ("550.54.15", [13], "550.54.15, is older than the 580 that CUDA 13 needs"),
        ("470.82", [12], "too old for JAX. Install 525 or later"),
        ("550.54.15", [12], "plugin for CUDA 12 did not start"),
        (None, [13], "its driver is not loaded"),
    ],
)
def test_the_cpu_is_refused_with_the_cause(driver, plugins, message, machine, start):
    machine(driver=driver)
    with pytest.raises(UserError, match=re.escape(message) + ".*JAX_PLATFORMS=cpu"):
        start(*plugins)


def test_the_cpu_of_a_tpu_host_is_refused(machine, start, monkeypatch):
    monkeypatch.setattr(_compat, "tpu_chips", lambda: (4, "v6e"))
    with pytest.raises(UserError, match="this machine has a TPU, but"):
        start()


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ({}, "CUDA_VISIBLE_DEVICES="),
        ({}, "SLURM_JOB_ID=7"),
        ({"denied": 8}, ""),
        ({"files": 0, "container": True}, ""),
        ({"driver": None}, "KUBERNETES_SERVICE_HOST=a"),
    ],
)
def test_a_job_that_was_given_no_gpu_is_only_warned(
    options, variables, machine, start, monkeypatch
):
    machine(**options)
    set_variables(monkeypatch, variables)
    warnings = []
    monkeypatch.setattr(cpu_fallback.log, "warning", warnings.append)
    start(13)
    assert ["given none of the machine's GPUs" in text for text in warnings] == [True]


def test_under_bazel_it_says_what_to_type(machine, start, monkeypatch):
    machine()
    monkeypatch.setenv("BUILD_WORKSPACE_DIRECTORY", "/home/a/project")
    program = "/home/bin/a/bazel-out/k8-opt/bin/maxtext/train.runfiles/__main__/maxtext/__main__.py"
    monkeypatch.setattr(sys, "argv", [program, "train"])
    with pytest.raises(UserError) as error:
        start()
    assert "`./bazelw run --config=gpu //maxtext:train`" in str(error.value)
    assert "`JAX_PLATFORMS=cpu ./bazelw run //maxtext:train`" in str(error.value)


def test_a_plugin_that_fails_to_start_ends_the_command_unless_the_cpu_is_asked_for(tmp_path):
    """JAX itself logs the plugin's traceback, and goes on."""
    root, packages = machines.make(tmp_path / "machine"), tmp_path / "packages"
    (packages / "jax_plugins").mkdir(parents=True)
    (packages / "jax_cuda13_plugin.py").touch()
    (packages / "jax_plugins/broken.py").write_text(
        "def initialize(): raise RuntimeError('Unable to load cuDNN.')"
    )
    path = f"{packages}:{helpers.environment()['PYTHONPATH']}"

    def plan(*keys):
        variables = {"MACHINE": root, "JAX_PLATFORMS": "", "PYTHONPATH": path}
        arguments = "plan", *helpers.TINY, "ici_fsdp_parallelism=3", *keys
        return helpers.start(*arguments, module=machines.__name__, **variables)

    fallen, asked = helpers.finish_all([plan(), plan("hardware=cpu")])
    assert "CUDA 13 did not start. JAX says: Unable to load cuDNN. To run on" in fallen.refusal()
    assert "do not divide the 8 devices" in asked.refusal()  # It got as far as the mesh.
    assert "XLA_FLAGS" not in asked.log


def test_a_command_for_which_the_cpu_is_enough_is_only_warned(machine, start, monkeypatch):
    machine(cards=1, driver=None)
    warnings = []
    monkeypatch.setattr(cpu_fallback.log, "warning", lambda text, x: warnings.append(text % x))
    start(cpu_is_enough=True)
    assert len(warnings) == 1 and warnings[0].endswith("its driver is not loaded")
