"""A user's own parts of a job. Written with the public names, they equal the packaged ones."""

import dataclasses
import functools
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import maxtext
from maxtext.python_api.fingerprint import fingerprint
from tests import helpers
from tests.post_training import cases
from tests.post_training.cases import assert_close

TINY = dict(pair.split("=") for pair in helpers.TINY)


def as_keys(arguments):
    return dict(pair.split("=", 1) for pair in arguments)


def train(root, job, name="run", **keys):
    return maxtext.train(
        **TINY | {"base_output_directory": root, "run_name": name} | keys, custom_job=job
    )


def values(run, name="learning/loss"):
    return [step[name] for step in run.history if name in step]


def job_with(**members):
    return type("Mine", (maxtext.JobDefinition,), members)


@dataclasses.dataclass(frozen=True)
class Dpo(maxtext.Objective):
    model: object
    reference: object
    beta: float

    def __call__(self, params, batch, context):
        def sums(output):
            return batch.by_sequence(maxtext.token_logprobs(output, batch.targets)).sum(2)

        ratios = sums(self.model.forward(params, batch).output)
        ratios -= sums(self.reference.output(params, batch, context))
        is_pair = batch.sequence_lengths[:, ::2] > 0
        losses = -jax.nn.log_sigmoid(self.beta * (ratios[:, ::2] - ratios[:, 1::2]))
        return maxtext.LossSums((losses * is_pair).sum(), is_pair.sum(dtype=jnp.float32))


class DpoLoss(maxtext.JobDefinition):
    beta: float

    def needs_reference(self, setup):
        return True

    def objective(self, setup, model, frozen):
        return Dpo(model, frozen["reference"], self.beta)


class Pairs:
    count = 3 * len(cases.ROWS)

    def row(self, index):
        pair = cases.ROWS[index % len(cases.ROWS)]
        prompt, answers = pair["prompt"], (pair["chosen"], pair["rejected"])
        return [
            {"tokens": prompt + x, "weights": [0] * len(prompt) + [1] * len(x)} for x in answers
        ]

    def pack(self, rows, length):
        return maxtext.build_forest(rows, length, sequences=2)

    def identity(self):
        return {"pairs": (1, 2)}


class WholeDpo(DpoLoss):
    def dataset(self, setup, split, batch_size):
        return Pairs()


def test_dpo_written_with_the_public_names_is_the_packaged_job_and_resumes(tmp_path):
    extra = f"reference_parameters_path={cases.REFERENCE}", "steps=3"
    packaged = cases.Dpo(tmp_path).train(*extra)
    keys = as_keys(packaged.arguments(*extra)) | {
        "custom_options": {"beta": 0.1},
        "metrics_file": "",
    }
    on_its_pairs = maxtext.train("dpo", custom_job=DpoLoss, **keys | {"run_name": "loss"})
    keys |= {"run_name": "whole", "dataset_type": "custom", "max_target_length": 64}
    keys |= {"gradient_clipping_threshold": 10, "checkpoint_period": 1}
    whole = maxtext.train("train", custom_job=WholeDpo, **keys)
    for run in on_its_pairs, whole:
        for name in "learning/loss", "learning/raw_grad_norm":
            assert_close(values(run, name), packaged.values(name))
    assert "learning/perplexity" not in whole.metrics

    shutil.rmtree(f"{whole.folder}/checkpoints/2")
    assert values(maxtext.train("train", custom_job=WholeDpo, **keys)) == values(whole)


@dataclasses.dataclass(frozen=True)
class Reinforce(maxtext.Objective):
    model: object
    temperature: float

    def __call__(self, params, batch, context):
        output, lengths = self.model.forward(params, batch).output, batch.sequence_lengths
        logprobs = maxtext.token_logprobs(output, batch.targets, temperature=self.temperature)
        means = batch.by_sequence(logprobs).sum(2) / jnp.maximum(lengths, 1)
        loss = -(batch.extras["advantage"] * means).sum()
        return maxtext.LossSums(loss, (lengths > 0).sum(dtype=jnp.float32))


@pytest.mark.slow
def test_rl_takes_a_loss_and_reward_functions_from_python(tmp_path):
    def low(completion_ids):
        return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]

    def objective(self, setup, model, frozen):
        return Reinforce(model, setup.config.decode_sampling_temperature)

    extra = "rl.grpo_beta=0", "enable_checkpointing=False"
    packaged = cases.Rl(tmp_path).train(*extra)
    keys = as_keys(packaged.arguments(*extra)) | {"run_name": "own", "metrics_file": ""}
    keys |= {"reward_functions": [low], "reward_functions_path": None}
    own = maxtext.train("rl", custom_job=job_with(objective=objective), **keys)
    for name in "rewards/score/mean", "learning/raw_grad_norm":
        assert_close(values(own, name), packaged.values(name))


def test_an_optimizer_and_a_hook_that_ends_the_run_which_then_resumes_exactly(tmp_path, capsys):
    seen = []

    class Lion(maxtext.JobDefinition):
        last_step: int = 9

        def optimizer(self, setup, model, learning_rate):
            return optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.lion(learning_rate))

        def hooks(self, setup):
            def watch(done):
                seen.append((done.metrics["param_norm"], optax.tree.norm(done.params)))
                return done.step == self.last_step

            return [maxtext.Hook(watch)]

    whole = train(tmp_path, Lion, "whole", adam_b1=0.5)
    assert (
        "Unused, unless Lion.optimizer reads them or calls super(): adam_b1"
        in capsys.readouterr().err
    )
    assert values(whole)[-1] < values(whole)[0] - 0.1
    np.testing.assert_allclose(*np.transpose(seen), rtol=1e-5)
    assert len(values(train(tmp_path, Lion, custom_options={"last_step": 1}))) == 2
    with pytest.raises(maxtext.UserError, match="optimizer"):
        train(tmp_path, None)
    assert values(train(tmp_path, Lion)) == values(whole)
    assert "custom_options was {'last_step': '1'} and is {}" in capsys.readouterr().err


class Gated(nnx.Module):
    def __init__(self, width, options):
        self.project = maxtext.Dense({"embed": width}, {"mlp": width}, options)
        self.gate = nnx.Param(maxtext.Weight((width,), ("embed",), mean=1.0, std=0.1))

    def __call__(self, x, context):
        return self.gate[...] * jnp.tanh(self.project(x)), {}


class Pooling(Gated):
    def __call__(self, x, context):
        i, j = jnp.arange(x.shape[1])[:, None], jnp.arange(x.shape[1])
        sees = (j <= i) & (i < context.mask[:, None])
        return super().__call__(sees / sees.sum(-1, keepdims=True) @ x, context)


@dataclasses.dataclass(frozen=True)
class Layer(maxtext.LayerConfig):
    module: type

    def build(self, width, options):
        return self.module(width, options)

    def multiply_adds(self, width, length):
        return width * width


def family_with(place="feed_forward", layer=Gated, **options):
    def change(block, number, keys):
        return dataclasses.replace(block, **{place: Layer(layer)}) if number % 2 else block

    return job_with(families={"mine": maxtext.derive_family("llama2", change, **options)})


def test_a_family_trains_generates_and_is_exported_and_loaded(tmp_path):
    names = {"mlp/gate": "gate", "mlp/project/kernel": "project.weight"}
    tensors = {path: "model.layers.{layer}.mlp." + name for path, name in names.items()}
    job = family_with(model_type="mine", tensors=tensors)
    keys = {"decoder_block": "mine", "base_num_decoder_layers": 4, "ici_tensor_parallelism": 2}
    run = train(tmp_path, job, **keys)
    assert values(run)[-1] < values(run)[0] - 0.3

    model = maxtext.LanguageModel(run.folder, custom_job=job)
    (answer,) = model.generate([[1, 2, 3]], max_new_tokens=3)
    folder = model.export(tmp_path / "out", export_dtype="float32")
    exported = maxtext.LanguageModel(folder, custom_job=job)
    (scored,) = exported.score([[1, 2, 3, *answer["completion_tokens"]]])
    np.testing.assert_allclose(scored["logprobs"][3:], answer["logprobs"], atol=1e-4)
    with pytest.raises(maxtext.UserError, match="name its file with custom_job"):
        maxtext.LanguageModel(run.folder)  # The family was known to those calls alone.


def test_a_mixer_gives_a_tree_what_its_paths_get_and_cannot_generate(tmp_path):
    job = family_with("mixer", Pooling)
    run = train(tmp_path, job, decoder_block="mine", steps=1)
    model = maxtext.LanguageModel(run.folder, custom_job=job)
    tree, path = model.score([{"tokens": [1, 2, 3, 4], "parents": [-1, 0, 0, 2]}, [1, 3, 4]])
    np.testing.assert_allclose(tree["logprobs"][2:], path["logprobs"][1:], atol=1e-5)
    with pytest.raises(maxtext.UserError, match="cannot generate"):
        model.generate([[1]])


FILE = """
import maxtext, optax
open(__file__ + ".ran", "w").close()

class Plain(maxtext.JobDefinition):
    rates: list[float] = [1.0]

    def optimizer(self, setup, model, learning_rate):
        return optax.chain(optax.sgd(learning_rate), optax.scale(sum(self.rates)))
"""


def test_the_command_line_runs_a_file_only_where_it_is_named(tmp_path):
    (file := tmp_path / "job.py").write_text(FILE)
    ran, run = tmp_path / "job.py.ran", helpers.Run(tmp_path)
    keys = f"custom_job={file}", "custom_options.rates=[0.25,0.25]", "learning_rate=0.02"
    helpers.maxtext("check", *run.arguments(*keys, "decoder_block=unknown")).succeeded()
    assert not ran.exists()
    packaged = helpers.Run(tmp_path, "packaged").train("opt_type=sgd")
    assert_close(run.train(*keys).values(), packaged.values())

    ran.unlink()
    maxtext.LanguageModel(run.folder)
    assert not ran.exists()
    file.write_text(FILE + "# Changed.")
    assert "custom_job_checksum was" in run.train(*keys).log
    file.write_text(FILE + "class Other(Plain): pass")
    assert f"choose one, as in custom_job={file}:Plain" in run.attempt(*keys).refusal()
    assert "Other supplies: optimizer" in run.train(*keys, f"custom_job={file}:Other").log
    file.write_text("1 / 0")
    assert "ZeroDivisionError" in run.attempt(*keys).refusal()


def test_each_file_imports_the_modules_beside_itself(tmp_path):
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        (folder / "beside_a_job.py").write_text(f"NAME = {name!r}")
        (folder / "job.py").write_text("import beside_a_job\nraise ValueError(beside_a_job.NAME)")
        with pytest.raises(maxtext.UserError, match=f"ValueError: {name} "):
            train(tmp_path, folder / "job.py")


SCALE = 1.0


def test_the_checksum_of_passed_code_follows_its_constants_and_not_its_state(monkeypatch):
    def made(factor, default=2.0):
        calls = []

        def reward(completions, offset=0):
            calls.append(completions)
            return factor * SCALE + offset

        return job_with(hooks=reward, option=default), reward

    job, reward = made(1)
    first = fingerprint([job])
    reward("a call")
    assert fingerprint([job]) == fingerprint([made(1)[0]]) == first
    others = [made(2)[0], made(1, default=3.0)[0], type("Child", (made(3)[0],), {})]
    others += [functools.partial(reward, offset=n) for n in (1, 2)]
    others += [family_with(layer=layer) for layer in (Gated, Pooling)]
    checksums = {first, *(fingerprint([own]) for own in others)}
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert len(checksums | {fingerprint([job])}) == len(others) + 2


@pytest.mark.parametrize("packaged", [cases.Dpo, cases.Rl])
def test_a_packaged_loss_keeps_its_reference_model(packaged, tmp_path):
    run, job = packaged(tmp_path), job_with(needs_reference=lambda self, setup: False)
    with pytest.raises(maxtext.UserError, match="needs a reference model"):
        maxtext.train(run.job, custom_job=job, **as_keys(run.arguments()))


def test_a_tensor_name_must_tell_the_layers_apart():
    with pytest.raises(maxtext.UserError, match=r"with \{layer\} in it"):
        family_with(model_type="mine", tensors={"mlp/gate": "model.gate"})


def loss_of(function):
    class Loss(maxtext.Objective):
        def __init__(self, model):
            self.model = model

        def __call__(self, params, batch, context):
            output = self.model.forward(params, batch).output
            return function(maxtext.token_logprobs(output, batch.targets))

    return job_with(objective=lambda self, setup, model, frozen: Loss(model))


def data_with(**members):
    return job_with(dataset=lambda *arguments: type("Rows", (Pairs,), members)())


class Linear(Gated):
    def __init__(self, width, options):
        self.project = nnx.Linear(width, width, rngs=nnx.Rngs(0))


class Bare(Gated):
    def __call__(self, x, context):
        return x


SUMMED = loss_of(lambda x: maxtext.LossSums(-x.sum(), 1.0))
OWN_DATA = {"dataset_type": "custom", "max_target_length": 64}
MINE = {"decoder_block": "mine"}


@pytest.mark.parametrize(
    ("job", "keys", "cause"),
    [
        (job_with(), {}, "overrides none of"),
        (job_with(optimiser=print), {}, "name it optimizer"),
        (job_with(compute_loss=print, hooks=print), {}, "name it objective"),
        (job_with(hooks=print, __annotations__={"steps": int}), {}, "private method"),
        (job_with(hooks=print, __annotations__={"size": "Unknown"}), {}, "cannot be found"),
        (job_with(steps=3, hooks=print), {}, "Mine.steps would replace a private method"),
        (job_with(hooks=print, __init__=lambda self, x: None), {}, "made without arguments"),
        (job_with(hooks=lambda *_: [print]), {}, "must return a list of maxtext.Hook"),
        (job_with(hooks=lambda *_: [maxtext.Hook(lambda done: 7)]), {}, "a hook returned 7"),
        (job_with(optimizer=lambda *_: optax.adam), {}, "must return an Optax transformation"),
        (job_with(objective=lambda *_: print), {}, "must return an Objective"),
        (job_with(families={"qwen3": None}), {}, "results of derive_family"),
        (DpoLoss, {}, "set custom_options.beta"),
        (DpoLoss, {"custom_options": {"bta": 1}}, "only beta"),
        (DpoLoss, {"custom_options": {"beta": "high"}}, "valid number"),
        (DpoLoss, {"custom_options": {"beta": 1}}, "does not say where its sequences lie"),
        (None, {"custom_options": {"beta": 1}}, "name its file with custom_job"),
        (loss_of(lambda x: x.sum()), {}, "must return LossSums"),
        (loss_of(lambda x: maxtext.LossSums(x, 1.0)), {}, "loss as a sum over the batch"),
        (SUMMED, {"dropout_rate": 0.1}, "dropout_rate would not act"),
        (SUMMED, as_keys(helpers.DEEPSEEK), "leaves out the model's auxiliary losses"),
        (SUMMED, {"reference_parameters_path": cases.REFERENCE}, "needs_reference"),
        (SUMMED, OWN_DATA, "has no method `dataset`"),
        (data_with(), {"dataset_type": "files"}, "set dataset_type=custom"),
        (data_with(count=0), OWN_DATA, "Rows.count must be"),
        (data_with(count=math.inf), OWN_DATA | {"steps": -1}, "has no end"),
        (data_with(identity=lambda self: {"x": {1}}), OWN_DATA, "JSON"),
        (data_with(pack=lambda self, rows, n: maxtext.build_forest(rows, n)), OWN_DATA, "set both"),
        (data_with(row=lambda self, index: [[1, 256]]), OWN_DATA, "token 256, outside"),
        (family_with(layer=Linear), MINE, "maxtext.Dense in place of nnx.Linear"),
        (family_with(layer=Bare), MINE, "return y, {}"),
    ],
)
def test_a_mistake_in_a_job_raises_user_error(job, keys, cause, tmp_path):
    with pytest.raises(maxtext.UserError, match=cause):
        train(tmp_path, job, enable_checkpointing=False, **keys)
