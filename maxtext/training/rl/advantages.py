"""Turns rewards into advantages, which say how much better a completion is than its group."""

import dataclasses

import numpy as np

from maxtext.inference.requests import Answer


@dataclasses.dataclass(frozen=True)
class Shaping:
    """What is added to the functions' rewards, and how the sums are compared.

    Attributes:
      scale: divides by the deviation of the rewards of the "group", or of the "batch"; or "none".
      epsilon: is added to that deviation.
      overlong_buffer: the penalty falls from 0 to -1 over so many tokens before the limit.
      latency_weight: a reward of 1 or more gains this times the share of tokens that its threads
        take off the critical path.
      latency_cap: the most of that share that counts.
    """

    scale: str = "group"
    epsilon: float = 1e-6
    overlong_buffer: int = 0
    latency_weight: float = 0.0
    latency_cap: float = 0.2

    def additions(self, answer: Answer, reward: float) -> dict[str, float]:
        """Returns what is added to a completion's reward, by name."""
        added, length = {}, len(answer.tokens)
        if self.overlong_buffer:
            left = answer.request.max_new_tokens - length
            added["overlong"] = min(0.0, left / self.overlong_buffer - 1)
        if self.latency_weight:
            saved = 1 - answer.critical_path / length if length else 0.0
            added["latency"] = self.latency_weight * min(saved, self.latency_cap) * (reward >= 1)
        return added

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Returns the advantages of rewards [prompts, completions].

        A NaN stands for a completion that no function scored. It is left out of its group, and
        gets 0, as does all of a group whose rewards are equal.
        """
        scored = np.ma.masked_invalid(rewards)
        centred = np.where(
            is_level(rewards)[:, None], 0, (scored - scored.mean(1)[:, None]).filled(0)
        )
        if self.scale == "none":
            return centred
        deviation = scored.std(1 if self.scale == "group" else None, ddof=1, keepdims=True)
        return centred / (np.ma.filled(deviation, 0) + self.epsilon)


def is_level(rewards: np.ndarray) -> np.ndarray:
    """Returns whether each group's rewards are all equal, so that it teaches nothing."""
    return np.ma.masked_invalid(rewards).ptp(1).filled(0) == 0
