"""What one update hands to the next, beside weights and samples."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from dschat.utils.flags.rl import RLConfig
from dschat.utils.flags.shared import DEFAULT_SCORE_CLIP


class LearningState:
    """The KL weight, the count of updates, and what is known of the reward model. Checkpoints hold it."""

    def __init__(self, config: RLConfig) -> None:
        self._config = config
        self.kl_ctl = config.kl_ctl
        self.updates_done = 0
        self.texts_cut = 0  # to fit the reward model
        self.usual_scores: list[float] | None = None  # the reward model's, from low to high, once they are known

    @property
    def actor_learns(self) -> bool:
        return self.updates_done >= self._config.critic_warmup_steps

    def note_scores(self, scores: Sequence[float], saved: list[float] | None) -> None:
        """Where step 2 has `saved` no usual scores with the reward model, they are the mean of the first ones."""
        finite = [score for score in scores if math.isfinite(score)]
        if self.usual_scores is None and (saved or finite):
            self.usual_scores = saved or [fmean(finite)] * 2

    def clipped(self, score: float) -> float:
        """A reward model's scores mean nothing far from those that it usually gives."""
        low, high = self.usual_scores or (0.0, 0.0)
        return min(max(score, low - DEFAULT_SCORE_CLIP), high + DEFAULT_SCORE_CLIP)

    def state(self) -> dict[str, Any]:
        return {
            "updates_done": self.updates_done,
            "texts_cut": self.texts_cut,
            "kl_ctl": self.kl_ctl,
            "first_kl_ctl": self._config.kl_ctl,
            "usual_scores": self.usual_scores,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        has_same_flag = state.get("first_kl_ctl", self._config.kl_ctl) == self._config.kl_ctl
        if self._config.target_kl and has_same_flag and state["kl_ctl"]:
            self.kl_ctl = state["kl_ctl"]
        self.updates_done = state["updates_done"]
        self.texts_cut = state["texts_cut"]
        self.usual_scores = state["usual_scores"]
