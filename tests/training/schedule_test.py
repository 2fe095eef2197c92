"""Steps at a learning rate of 0 draw a warning."""

import pytest

from maxtext.jobs.builders import training
from tests import helpers


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "steps=22 learning_rate_schedule_steps=20",
            "0 from step 20 on, so the last 2 of steps=22",
        ),
        ("steps=20 learning_rate=0", "learning_rate=0"),
        ("steps=1 learning_rate_schedule_steps=20", "only step has a learning rate of 0"),
        ("steps=20 learning_rate_schedule_steps=20", ""),
        ("steps=10 learning_rate_schedule_steps=20", ""),
        ("steps=1", ""),
    ],
)
def test_idle_steps(keys, message, caplog, monkeypatch):
    monkeypatch.setattr(training.log, "handlers", [caplog.handler])
    monkeypatch.setattr(training.log, "propagate", False)
    config = helpers.config(*keys.split())
    built = training.step_config(config, helpers.model(), helpers.mesh(fsdp=8), config.steps)
    assert (built.learning_rate(config.steps - 1) == 0) == bool(message)
    assert len(caplog.messages) == bool(message)
    assert message in caplog.text
