"""Picks the next token from its logits."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws a token, after the temperature, then top-k, then top-p are applied."""

    temperature: float  # 0: the likeliest.
    top_k: int  # 0: all.
    top_p: float
    rng: np.random.Generator

    def __call__(self, logits: np.ndarray) -> int:
        """Returns the token that is drawn from logits [V]."""
        if self.temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        odds = np.exp((logits[order].astype(np.float64) - logits.max()) / self.temperature)
        cumulative = odds.cumsum()
        kept = cumulative[np.searchsorted(cumulative, self.top_p * cumulative[-1])]
        return int(order[np.searchsorted(cumulative, self.rng.random() * kept)])
