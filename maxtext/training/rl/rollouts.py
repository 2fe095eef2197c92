"""Turns a step's prompts into its batch: draws completions, rewards them, and packs them."""

import dataclasses
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from maxtext.data.answer_loader import on_devices
from maxtext.data.batch import Batch
from maxtext.data.prompt_loader import PromptLoader, Prompts
from maxtext.errors import SharedError, UserError
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.reporting import completions as reported
from maxtext.reporting.reporter import COMPILING
from maxtext.runtime import cluster
from maxtext.training.objectives import scoring
from maxtext.training.objectives.base import LossSums
from maxtext.training.rl import advantages, experience
from maxtext.training.rl.advantages import Shaping
from maxtext.training.rl.drawing import Drawer
from maxtext.training.rl.experience import Episode, Experience
from maxtext.training.rl.rewards import Completion, Rewards, Scores

_EVALUATION_STEP = 2**32 - 1  # Every evaluation has the same draws, so only the weights differ.
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """How held-out prompts are completed, and whether a prompt's completions solve it."""

    drawer: Drawer
    solved: Callable[[Sequence[Completion]], float] | None = None


@dataclasses.dataclass
class GroupRollouts:
    """GRPO's rollouts. See `run.config.Rollouts`.

    Attributes:
      model: the one that is trained.
      temperature: of the draws, and so of the log-probabilities that the loss compares.
      loader: lays the batches out.
      folder: the run's.
      steps: of the whole run.
      masks_truncated: a completion that is cut at its limit is rewarded, and not trained on.
      sample: the latest batch's first group, as `reporting.completions` stores it.
    """

    model: Model
    temperature: float
    loader: PromptLoader
    drawer: Drawer
    held_out: HeldOut | None
    rewards: Rewards
    shaping: Shaping
    folder: str
    steps: int
    masks_truncated: bool = False
    sample: dict[str, Any] | None = None
    _latest: Experience | None = None
    _step: int = 0
    _has_iterations_left: bool = False

    def __post_init__(self) -> None:
        self._logprobs = scoring.scorer(self.model, self.temperature)

    def batch(self, params: Tree, prompts: Prompts, step: int) -> tuple[Batch, dict[str, float]]:
        """Returns a step's batch and its metrics. A later iteration has the first one's."""
        first, self._step, spent = step - prompts.iteration, step, dict[str, float]()
        if prompts.iteration and not (self._latest and self._latest.step == first):
            self._latest = self._stored(prompts, first)
        if not (prompts.iteration and self._latest):
            self._latest = self._explore(params, prompts, first, spent)
        self._has_iterations_left = prompts.iteration + 1 < self.loader.iterations
        return self._pack(self._latest)[0], self._latest.metrics | spent

    def before_saving(self, step: int) -> None:
        """Stores the completions if later steps train on them, as their weights will be gone."""
        if self._latest and self._has_iterations_left and jax.process_index() == 0:
            experience.write(self.folder, self._latest)

    def evaluate(self, params: Tree, prompts: Prompts) -> LossSums:
        """Returns the sums over some held-out prompts. The loss is minus the reward."""
        assert self.held_out
        drawer, solved = self.held_out.drawer, self.held_out.solved
        drawn = drawer.draw(params, prompts.items, _EVALUATION_STEP, prompts.position).completions
        rewards, scores = self._rewarded(drawn, "with any steps that are left")
        is_scored = ~np.isnan(rewards)
        values = {"reward": rewards, "length": [len(own.answer.tokens) for own in drawn]}
        for name, own in scores.by_function.items():
            values[f"rewards/{name}"] = _numbers(own)
            values[f"rewards/{name}/count"] = [x is not None for x in own]
        if drawer.threads:
            values["critical_path"] = [own.answer.critical_path for own in drawn]
        if solved:
            size = drawer.answers
            of_prompts = [solved(drawn[at : at + size]) for at in range(0, len(drawn), size)]
            values["correct"] = np.repeat(of_prompts, size)
        sums: dict[str, Any] = {k: np.nansum(np.array(x)[is_scored]) for k, x in values.items()}
        return LossSums(-sums["reward"], is_scored.sum(), sums)

    def _stored(self, prompts: Prompts, first: int) -> Experience | None:
        """Returns the completions that a resumed run was training on. All processes call it."""
        stored = experience.read(self.folder, first)
        tokens = [prompt.tokens.tolist() for prompt in prompts.items]
        fits = stored and stored.prompts == tokens and len(stored.groups[0]) == self.drawer.answers
        if cluster.gather(bool(fits)).all():
            return stored
        log.warning(
            f"The completions of step {first} are not in {self.folder}/{experience.FOLDER}, so "
            "they are drawn again with today's weights. The run will differ from an unbroken one"
        )
        return None

    def _explore(
        self, params: Tree, prompts: Prompts, step: int, spent: dict[str, float]
    ) -> Experience:
        """Draws and rewards a batch's completions, and notes in `spent` how long that took."""
        started, size = time.perf_counter(), self.drawer.answers
        drawn, counts = self.drawer.draw(params, prompts.items, step)
        spent[COMPILING], drawn_at = counts.compile_seconds, time.perf_counter()
        spent["perf/rollout_seconds"] = drawn_at - started - counts.compile_seconds
        rewards, scores = self._rewarded(drawn, "from this step")
        spent["perf/reward_seconds"] = time.perf_counter() - drawn_at

        of_each = self.shaping.advantages(rewards.reshape(-1, size)).ravel().tolist()
        episodes = list(map(self._episode, drawn, of_each))
        made = Experience(
            step,
            [prompt.tokens.tolist() for prompt in prompts.items],
            [episodes[at : at + size] for at in range(0, len(episodes), size)],
            _metrics(drawn, rewards.reshape(-1, size), scores, bool(self.drawer.threads)),
        )
        made.metrics["perf/prefilled_tokens"] = counts.prefilled_tokens
        if self.loader.iterations > 1:
            self._add_old_logprobs(params, made)
        shown = [None if np.isnan(x) else x for x in rewards[:size].tolist()]
        self.sample = reported.fields(drawn[0].prompt_text, [x.text for x in drawn[:size]], shown)
        return made

    def _rewarded(self, drawn: Sequence[Completion], going_on: str) -> tuple[np.ndarray, Scores]:
        """Returns each completion's whole reward, or NaN if it has none, and the reward's parts.

        Process 0 calls the functions, so they see the same batches in a job of any size.
        `going_on` ends the message if one of them fails.
        """
        reply: dict[str, Any] = {}
        cluster.heartbeat("computing rewards")
        if jax.process_index() == 0:
            try:
                reply["scores"] = self.rewards.score(drawn, self._step, self.steps)
            except UserError as error:
                reply["error"] = str(error)
        reply = json.loads(cluster.broadcast(json.dumps(reply).encode()))
        if "error" in reply:
            raise SharedError(f"{reply['error']}. Mend it, and the same command goes on {going_on}")
        scores = Scores(*reply["scores"])
        rewards = _numbers(self.rewards.totals(scores))
        added = list(map(self.shaping.additions, (own.answer for own in drawn), rewards))
        for name in added[0]:
            scores.by_function[name] = [own[name] for own in added]
        return rewards + [sum(own.values()) for own in added], scores

    def _episode(self, completion: Completion, advantage: float) -> Episode:
        answer = completion.answer
        if self.masks_truncated and answer.finish_reason == "length":
            return Episode([], [], [], [], advantage)
        return Episode(
            answer.tokens, answer.logprobs, sorted(answer.forced), answer.blocks, advantage
        )

    def _pack(self, made: Experience) -> tuple[Batch, list[tuple[Episode, int, int]]]:
        """Returns the batch, and the row and the index of each episode in it.

        With fewer prompts than rows, a group is split, and its prompt computed in several rows.
        """
        size, groups, members = self.loader.layout.answers_in_a_group, [], []
        for prompt, episodes in zip(map(np.array, made.prompts), made.groups, strict=True):
            for at in range(0, len(episodes), size):
                members.append(episodes[at : at + size])
                groups.append([episode.scored(prompt) for episode in members[-1]])
        batch, places = self.loader.layout.pack(groups)
        located = [
            (episode, row, index)
            for own, (row, first) in zip(members, places, strict=True)
            for index, episode in enumerate(own, first)
        ]
        return on_devices(batch, self.loader.mesh), located

    def _add_old_logprobs(self, params: Tree, made: Experience) -> None:
        """Notes the trainer's own log-probabilities, as the sampler's are rounded otherwise."""
        batch, located = self._pack(made)
        logprobs = np.asarray(self._logprobs(params, batch))
        for episode, row, index in located:
            count = len(episode.tokens) - len(episode.forced)
            episode.old_logprobs = logprobs[row, index, :count].tolist()


def _numbers(values: Sequence[float | None]) -> np.ndarray:
    return np.array(values, np.float64)  # None becomes NaN.


def _metrics(
    drawn: Sequence[Completion], rewards: np.ndarray, scores: Scores, has_threads: bool
) -> dict[str, float]:
    """Returns a batch's metrics, for rewards [prompts, completions]."""
    lengths, scored = [len(own.answer.tokens) for own in drawn], rewards[~np.isnan(rewards)]
    if not scored.size:
        log.warning("Every reward function gave None for all of a step's completions")
    metrics = {
        reported.REWARD: scored.mean() if scored.size else 0,
        "rewards/score/std": scored.std() if scored.size else 0,
        "rewards/frac_zero_std": advantages.is_level(rewards).mean(),
        "rewards/frac_unscored": np.isnan(rewards).mean(),
        reported.LENGTH: np.mean(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": np.mean([x.answer.finish_reason == "length" for x in drawn]),
    }
    if has_threads:
        metrics["completions/mean_critical_path"] = np.mean([x.answer.critical_path for x in drawn])
    for name, values in scores.by_function.items():
        if given := [value for value in values if value is not None]:
            metrics[f"rewards/{name}"] = np.mean(given)
    logged = {f"rewards/logged/{name}": value for name, value in scores.logged.items()}
    return {name: float(value) for name, value in (logged | metrics).items()}
