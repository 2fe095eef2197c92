"""DPO, GRPO and threads on a model whose layers keep a state."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from maxtext.inference.capacity import Buckets, Capacity
from maxtext.inference.decoder import Decoder
from maxtext.inference.engine import Engine
from maxtext.inference.requests import Request
from maxtext.inference.threads import with_threads
from tests import helpers
from tests import huggingface as hf
from tests.post_training import threads
from tests.post_training.cases import LORA, Dpo, Rl


@pytest.mark.slow
def test_threads_fork_the_state_and_draw_what_they_would_after_a_prefill():
    outlines = "a" * 40 + "<Outlines><Outline>1: a<Outline>2:"
    requests = [Request(threads.ids(start + outlines), 70, 4) for start in ("a" * 30, "") * 3]
    capacity, results = Capacity(8, 52, 8, Buckets((), (32,))), []
    with jax.set_mesh(helpers.mesh()):
        model, params = threads.tagger(*helpers.HYBRID)
        decoder = Decoder(model)
        for kept in 0, 2, 16:  # With two, most states are gone before they are needed.
            own = dataclasses.replace(capacity, kept_states=kept)
            make = functools.partial(Engine, decoder, decoder.prepare(params), own)
            engine = with_threads(make, threads.DRAWING, threads.SYNTAX)
            results.append((engine.generate(requests), engine.counts.prefilled_tokens))
    (prefilled, *others), (most, some, few) = zip(*results, strict=True)
    assert any(len(block) > 1 for answer in prefilled for block in answer.blocks)
    for forked in others:
        assert [own.tokens for own in forked] == [own.tokens for own in prefilled]
        for own, other in zip(forked, prefilled, strict=True):
            np.testing.assert_allclose(own.logprobs, other.logprobs, atol=1e-4)
    assert 10 * few < some < most


@pytest.mark.slow
def test_dpo_starts_at_its_reference_and_learns(tmp_path):
    run = Dpo(tmp_path).train(f"load_parameters_path={hf.FAMILIES['qwen3_5_text']}", *LORA)
    assert run.values()[0] == pytest.approx(np.log(2), abs=1e-5)
    assert run.values()[-1] < run.values()[0] - 0.01


@pytest.mark.slow
def test_grpo_trains_on_the_log_probabilities_that_its_forked_rollouts_had(tmp_path):
    run = Rl(tmp_path).train(f"load_parameters_path={hf.FAMILIES['qwen3_5_text']}")
    assert max(run.values("sampling/logprob_difference")) < 1e-4
    assert min(run.values("learning/raw_grad_norm")) > 0
