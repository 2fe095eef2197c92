"""A job in one file: an objective with signed weights, its data, and a row of the command table."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from maxtext.cli import commands
from maxtext.data.batch import pack_chains
from maxtext.jobs.definition import JobDefinition
from maxtext.models.model import Model
from maxtext.training.losses.logprobs import token_logprobs
from maxtext.training.objectives.base import LossSums, Objective
from tests import helpers

REWARDED, PUNISHED = np.arange(10, 30), np.arange(110, 130)


@dataclasses.dataclass(frozen=True)
class Reinforce(Objective):
    """Makes a row likelier if its advantage is positive, and less likely if it is negative."""

    model: Model

    def __call__(self, params, batch, context):
        logprobs = token_logprobs(self.model.output(params, batch), batch.targets)
        signed = batch.weights * batch.extras["advantage"][:, None]
        metrics = {  # Each kind has half of the tokens.
            "rewarded": 2 * jnp.where(signed > 0, logprobs, 0).sum(),
            "punished": 2 * jnp.where(signed < 0, logprobs, 0).sum(),
        }
        return LossSums(-(signed * logprobs).sum(), batch.weights.sum(), metrics)

    def log_line(self, metrics):
        return f"margin: {metrics['rewarded'] - metrics['punished']:.2f}"


def pack(rows, length):
    advantages = np.float32([1 if row[0] is REWARDED else -1 for row in rows])
    return pack_chains(rows, length).replace(extras={"advantage": advantages})


class Reinforcing(JobDefinition):
    def objective(self, setup, model, frozen):
        return Reinforce(model)

    def dataset(self, setup, split, batch_size):
        return helpers.Rows([[REWARDED], [PUNISHED]] * 16, pack)


def test_a_positive_weight_raises_a_row_and_a_negative_one_lowers_it(tmp_path, monkeypatch):
    row = commands.Trainer(
        "reinforce", "A toy.", definition=f"{__name__}:Reinforcing", is_meant_by=lambda _: False
    )
    monkeypatch.setitem(commands.COMMANDS, row.name, row)
    run = helpers.Run(tmp_path)
    keys = "eval_interval=3", "eval_steps=1", "enable_checkpointing=False"
    log = helpers.maxtext("reinforce", *run.arguments(*keys)).succeeded().log
    rewarded, punished = (np.array(run.values(f"learning/{x}")) for x in ("rewarded", "punished"))
    assert rewarded[-1] > rewarded[0] + 1
    assert punished[-1] < punished[0] - 1
    np.testing.assert_allclose(run.values(), (punished - rewarded) / 2, atol=1e-5)
    assert f"margin: {rewarded[-1] - punished[-1]:.2f}" in log
    # The evaluation after step 0 has the weights that step 1 starts from.
    np.testing.assert_allclose(run.values("eval/avg_punished")[0], punished[1], rtol=1e-5)
    assert "  reinforce " in helpers.maxtext("--help").out
