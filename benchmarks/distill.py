"""A distillation step, beside a student's own step and a teacher's forward pass."""

import jax
import jax.numpy as jnp

from benchmarks import measure, train_step
from maxtext.configs import loader
from maxtext.data.batch import padding
from maxtext.jobs.builders import devices
from maxtext.jobs.distill import KnowledgeDistillation
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.models.model import Output
from maxtext.training.losses import divergence
from maxtext.training.losses.logprobs import token_logprobs

TOKENS, VOCAB, STUDENT, TEACHER = 4096, 151_936, 256, 512


def model(width: int) -> list[str]:
    """Returns the keys of a model of this width."""
    shape = train_step.keys(1, TOKENS, width, 3 * width, 4, width // 64, VOCAB)
    return [*shape, "dtype=float32", "remat_policy=none", "logits_via_embedding=True"]


def teacher_pass() -> measure.Timer:
    """Returns a timer of the teacher, up to each token's log-probability."""
    config = loader.load(model(TEACHER)).config
    with devices.on_mesh(config) as mesh:
        job = Pretraining().make_job(Setup(config), mesh)
        arrays = job.model.initial_params(1, mesh), *job.loader.batches(0, 1)
        forward = jax.jit(lambda params, b: token_logprobs(job.model.output(params, b), b.targets))
        compiled = forward.lower(*arrays).compile()
    return measure.timer(lambda: compiled(*arrays))


def loss_bytes(temperature: float) -> int:
    """Returns the temporary memory of the loss and its gradient."""

    def loss(student: Output, teacher: Output, blend: divergence.Blend) -> tuple[jax.Array, dict]:
        sums = divergence.summed_loss(student, teacher, batch, blend)
        return sums["loss"], sums

    batch = padding(1, TOKENS).replace(weights=jnp.ones((1, TOKENS)))
    outputs = (
        Output(jnp.zeros((1, TOKENS, width)), jnp.zeros((VOCAB, width)), True)
        for width in (STUDENT, TEACHER)
    )
    blend = divergence.Blend(0.5, None if temperature == 1 else temperature, 0.0)
    with devices.on_mesh(loader.defaults()):
        return measure.extra_bytes(
            jax.jit(jax.grad(loss, has_aux=True)).lower(*outputs, blend).compile()
        )


def main() -> None:
    options, temperatures = measure.parser(__doc__, shared=["rounds"]).parse_args(), (1, 2)
    measure.describe_machine()
    timers = {"student": train_step.our_step(model(STUDENT))[0], "teacher": teacher_pass()}
    both = [*model(STUDENT), *(f"teacher_overrides.{key}" for key in model(TEACHER))]
    for t in temperatures:
        keys = [*both, f"distill_temperature={t}"]
        timers[str(t)] = train_step.our_step(keys, KnowledgeDistillation)[0]
    seconds = measure.race(timers, options.rounds)
    print(
        f"Student's step: {seconds['student']:.1f} s. Teacher's pass: {seconds['teacher']:.1f} s."
    )
    rows = [
        {
            "Temperature": str(t),
            "Step": f"{seconds[str(t)]:.1f} s",
            "Of their sum": f"{seconds[str(t)] / (seconds['student'] + seconds['teacher']):.2f}x",
            "Memory of the loss": f"{loss_bytes(t) / 1e9:.2f} GB",
        }
        for t in temperatures
    ]
    measure.print_table(rows)


if __name__ == "__main__":
    main()
