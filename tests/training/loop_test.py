"""The loop with a step in flight, as it runs on an accelerator."""

import math
import re
import signal
import threading
import time

import jax
import jax.numpy as jnp
import pytest

from maxtext.data.loader import Loader
from maxtext.errors import RunError, UserError
from maxtext.run import runner
from maxtext.training import loop
from maxtext.training.stop_signals import StopSignals
from tests import helpers


class Counter:
    """Trains a state that counts the steps. A batch is that step's loss."""

    def __init__(self, wanted=()):
        self.events, self.states, self.done = [], {}, []
        self.hook = loop.Hook(self._after_step, needs_state=lambda step: step in wanted)
        self._step = jax.jit(self._add_one, donate_argnums=0)
        self._step(jnp.zeros((), int), 1.0)  # A first step of over a second would be waited for.

    def train(self, batches, steps, keep_in_flight=True):
        signals = StopSignals(save_seconds=0)
        arguments = iter(batches), range(steps), [self.hook], signals, lambda doing: None
        with signals.installed():
            return loop.train(jnp.zeros((), int), self._launch, *arguments, keep_in_flight)

    @staticmethod
    def _add_one(count, loss):
        return count + 1, dict.fromkeys(["loss", "raw_grad_norm", "param_norm"], loss)

    def _launch(self, state, batch):
        self.events.append("launch")
        return self._step(state, batch)

    def _after_step(self, done):
        self.events.append(done.step)
        self.done.append(done)
        if not done.state.is_deleted():
            self.states[done.step] = int(done.state + 0)


def test_the_next_step_is_launched_first_unless_the_state_is_needed():
    counter = Counter(wanted=[3])
    assert counter.train([1.0] * 6, 6) == (5, 0)
    launch = "launch"
    assert counter.events == [launch, 0, launch, launch, 1, launch, 2, 3, launch, launch, 4, 5]
    assert counter.states == {0: 1, 3: 4, 5: 6}


@pytest.mark.parametrize("bad", [2, 3])
def test_a_nan_reaches_no_hook(bad):
    counter = Counter(wanted=[3])
    with pytest.raises(RunError, match=f"loss is nan at step {bad}"):
        counter.train([math.nan if step == bad else 1.0 for step in range(6)], 6)
    assert [done.step for done in counter.done] == list(range(bad))


def test_a_signal_stops_the_run_at_a_step_whose_state_is_whole():
    def batches():
        yield from [1.0] * 3
        signal.raise_signal(signal.SIGTERM)  # While step 2 is running, and 3 is to be launched.
        yield from [1.0] * 9

    counter = Counter()
    assert counter.train(batches(), 9) == (3, signal.SIGTERM)
    assert [done.step for done in counter.done if done.must_save] == [3]
    assert counter.states[3] == 4 == counter.events.count("launch")


def test_a_step_is_reported_with_its_state_if_the_next_batch_cannot_be_read():
    def batches():
        yield from [1.0] * 3
        raise UserError("unreadable")

    counter = Counter()
    with pytest.raises(UserError, match="unreadable"):
        counter.train(batches(), 9)
    assert counter.states == {0: 1, 2: 3}


def test_a_wait_for_data_is_not_counted_while_the_step_before_is_running(monkeypatch):
    """On a clock that moves only when told: step 1 ends at 5, and batch 2 comes at 7."""
    now, may_end, has_ended, read = [0.0], threading.Event(), threading.Event(), loop._read
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] + 1e-9 * len(counter.events))

    def slow_read(metrics):
        if metrics["loss"] == 1:
            may_end.wait()
        result = read(metrics)
        if metrics["loss"] == 1:
            has_ended.set()
        return result

    def batches():
        yield from [0.0, 1.0]
        now[0] = 5.0
        may_end.set()
        has_ended.wait()
        now[0] = 7.0
        yield 2.0

    monkeypatch.setattr(loop, "_read", slow_read)
    (counter := Counter()).train(batches(), 3)
    times = [x for done in counter.done[1:] for x in (done.seconds, done.data_seconds)]
    assert times == pytest.approx([5, 0, 2, 2], abs=1e-6)


def test_a_whole_run_is_the_same_with_a_step_in_flight(tmp_path, monkeypatch):
    keys = "steps=12", "checkpoint_period=5", "eval_interval=4", "eval_steps=1"
    plain = helpers.Run(tmp_path, "plain").train(*keys)
    monkeypatch.setattr(runner, "_keeps_a_step_in_flight", lambda job, config: True)
    ahead = helpers.Run(tmp_path, "ahead").train(*keys)
    for name in "learning/loss", "eval/avg_loss":
        assert ahead.values(name) == plain.values(name)
    assert ahead.saved_steps() == plain.saved_steps() == [0, 5, 10, 11]
    for run in plain, ahead:
        run.train(*keys, "steps=13")
    assert ahead.values() == plain.values()


def test_slow_data_shows_in_the_log_and_lowers_the_speed(tmp_path, monkeypatch):
    real = Loader.batches

    def late(self, *arguments):
        for batch in real(self, *arguments):
            time.sleep(0.3)
            yield batch

    monkeypatch.setattr(Loader, "batches", late)
    run = helpers.Run(tmp_path).train("steps=3", "enable_checkpointing=False")
    assert re.search(r"Waiting for data took [\d.]+ s, or \d+% of step 2\n", run.log)
    assert run.log.count("raise grain_worker_count") == 1
    last = run.records()[-1]
    assert 0.3 <= last["perf/data_wait_seconds"] < last["perf/step_time_seconds"]
    assert last["perf/per_device_tokens_per_sec"] < last["perf/per_device_tokens"] / 0.3
