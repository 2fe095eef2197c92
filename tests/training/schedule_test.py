"""The rate at each step, and the warning that steps at a rate of 0 draw."""

import numpy as np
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


@pytest.mark.parametrize(
    ("keys", "last"),
    [
        ("wsd_decay_steps_fraction=0.45", [10, 7, 4, 1]),
        ("wsd_decay_steps_fraction=0.45 wsd_decay_style=cosine", [10, 7.75, 3.25, 1]),
        ("wsd_decay_steps_fraction=0.1", [10, 10, 10, 10]),
        ("wsd_decay_steps_fraction=0.1 wsd_decay_style=cosine", [10, 10, 10, 1]),
        ("wsd_decay_steps_fraction=0", [10, 10, 10, 10]),
    ],
)
def test_wsd_warms_up_stays_and_decays(keys, last):
    shared = "lr_schedule_type=wsd", "learning_rate=10", "warmup_steps_fraction=0.2", "steps=10"
    config = helpers.config(*shared, *keys.split())
    built = training.step_config(config, helpers.model(), helpers.mesh(fsdp=8), config.steps)
    expected = [0, 5, 10, 10, 10, 10, *last, 0, 0]
    np.testing.assert_allclose(built.learning_rate(np.arange(12)), expected, rtol=1e-6)


def test_the_warm_up_and_the_decay_may_not_overlap(tmp_path):
    keys = "lr_schedule_type=wsd", "warmup_steps_fraction=0.5", "wsd_decay_steps_fraction=0.6"
    assert "more than the whole schedule" in helpers.Run(tmp_path).attempt(*keys).refusal()
