"""A batch of completions with their advantages, and the file that stores it.

With rl.num_iterations above 1, several steps train on one batch. A run that resumes between them
reads the file, because the weights that sampled the batch are gone.
"""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np

from maxtext.data.answers import Scored, after
from maxtext.errors import UserError
from maxtext.io import sealed, storage
from maxtext.training.objectives import policy

FOLDER = "rollouts"  # In the run's.
FORMAT_VERSION = 1


@dataclasses.dataclass
class Episode:
    """A completion, as the loss needs it. The first four fields are those of an `Answer`.

    Attributes:
      old_logprobs: of the tokens that were drawn, in the order of `scored`; or empty.
    """

    tokens: list[int]
    logprobs: list[float]
    forced: list[int]
    blocks: Sequence[Sequence[Sequence[int]]]
    advantage: float
    old_logprobs: list[float] = dataclasses.field(default_factory=list)

    def scored(self, prompt: np.ndarray) -> Scored:
        """Returns its paths. Each token that was drawn has weight once, in the context it had.

        So a later thread has weight on a path of its own, which leaves out its earlier siblings.
        """
        indices, has_weight = np.arange(len(self.tokens)), np.ones(len(self.tokens), bool)
        has_weight[self.forced] = False
        on_spine, routes = has_weight.copy(), []
        for (first, _), *others in self.blocks:
            for start, stop in others:
                own = np.r_[:first, start:stop]
                routes.append((own, has_weight[own] & (own >= start)))
                on_spine[start:stop] = False
        paths, drawn = [], [indices[:0]]
        for route, weights in [(indices, on_spine), *routes]:
            if weights.any():
                end = np.flatnonzero(weights)[-1] + 1  # No token with weight sees what follows.
                paths.append(after(prompt, np.take(self.tokens, route[:end])))
                paths[-1].weights[len(prompt) :] = weights[:end]
                drawn.append(route[weights])
        sampled = np.array(self.logprobs, np.float32)[np.concatenate(drawn)]
        old = self.old_logprobs or np.zeros_like(sampled)
        values = {policy.ADVANTAGE: self.advantage, policy.SAMPLED: sampled, policy.OLD: old}
        return Scored(paths, values)


@dataclasses.dataclass
class Experience:
    """The completions of a batch of prompts.

    Attributes:
      step: the first that trains on them.
      prompts: their tokens.
      groups: each prompt's completions.
      metrics: of their rewards and their lengths.
    """

    step: int
    prompts: list[list[int]]
    groups: list[list[Episode]]
    metrics: dict[str, float]


def _path(run_folder: str, step: int) -> str:
    return f"{run_folder}/{FOLDER}/{step}.json"


def write(run_folder: str, experience: Experience) -> None:
    """Stores it in the run's folder."""
    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(experience)}
    storage.write(_path(run_folder, experience.step), json.dumps(sealed.seal(fields)).encode())


def read(run_folder: str, step: int) -> Experience | None:
    """Returns what was stored for a batch's first step; None if that is missing or damaged."""
    try:
        stored = json.loads(storage.read(path := _path(run_folder, step)))
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; use the release that wrote it"
            )
        fields = sealed.unseal(stored, is_required=True)
        groups = [[Episode(**own) for own in group] for group in fields["groups"]]
        return Experience(fields["step"], fields["prompts"], groups, fields["metrics"])
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return None
