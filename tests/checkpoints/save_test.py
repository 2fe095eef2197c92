"""A CPU saves a large state without holding it twice."""

import jax
import numpy as np

from maxtext.checkpoints import save
from tests import helpers


def test_the_step_after_a_large_save_reuses_the_states_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "_LARGE_BYTES", 1000)
    places, saver_save = [], save.Saver.save

    def watch(saver, step, state, record):
        saver_save(saver, step, state, record)
        assert (tmp_path / f"run/checkpoints/{step}/items").is_dir()
        shards = (x.addressable_shards[0] for x in jax.tree.leaves(state["params"]))
        places.append([shard.data.unsafe_buffer_pointer() for shard in shards])

    monkeypatch.setattr(save.Saver, "save", watch)
    keys = "checkpoint_period=1", "learning_rate_schedule_steps=4"
    run = helpers.Run(tmp_path).train(*keys, "steps=3")
    assert "Steps wait for saves" in run.log
    assert places[0] == places[1] == places[2]

    monkeypatch.undo()
    unbroken = helpers.Run(tmp_path, "unbroken").train(*keys)
    assert "Steps wait for saves" not in unbroken.log
    np.testing.assert_array_equal(run.train(*keys).values(), unbroken.values())
