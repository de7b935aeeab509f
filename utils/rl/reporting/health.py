"""Signs that a run will end cleanly and have learned nothing. Each is told once, with what to try."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.flags.rl import RLConfig
from dschat.utils.flags.shared import MOSTLY_FLAT
from dschat.utils.rl.samples import Experience

PATIENCE = 3  # A symptom must show in this many updates in a row, or in the whole of a shorter run.
RUNAWAY_KL = 20.0
RUNAWAY_KL_PER_TOKEN = 0.25
LARGE_GAP = 0.1


def refuse_cut_answers(samples: list[Experience], config: RLConfig) -> None:
    """Stops a run if the default length cuts most of its first answers, since a checker finds nothing in those.

    A length that the user has given is taken as meant.
    """
    if not config.needs_whole_answers or "max_answer_seq_len" in config.given:
        return
    limit = config.max_answer_seq_len
    cut = [sample for sample in samples if not sample.stopped and len(sample.after_prompt) >= limit]
    if len(cut) > len(samples) / 2:
        raise UserError(
            f"{len(cut)} of the first {len(samples)} answers were cut at the default of {limit} tokens. "
            "Pass a higher --max_answer_seq_len, or that same number to go on with cut answers. A model that never "
            "stops needs --stop_strings or --eos_token."
        )


def symptoms(config: RLConfig, samples: list[Experience], metrics: dict[str, Any]) -> Iterator[str]:
    """Yields a warning for each symptom that one update shows."""
    if config.has_reward and len(samples) > 1 and metrics["reward_std"] < 1e-7:
        yield (
            "The reward is constant: all answers get the same score, so there is nothing to learn. "
            "Check the reward on a few answers (--print_answers), or raise --temperature."
        )

    unscored = [sample for sample in samples if not sample.is_scored]
    if len(unscored) > len(samples) / 2:
        yield "Most answers have no score, and teach nothing: every reward function returns None for them."

    if metrics.get("tool_calls") == 0:
        yield (
            "No tool is called: the actor writes no call, or --max_answer_seq_len leaves no room for a result. "
            "Look at its turns (--print_answers); it may need fine-tuning on a few episodes first."
        )

    if metrics.get("tool_failures", 0) > metrics.get("tool_calls", 0) / 2:
        yield "Most calls of a tool fail, or have their result cut. The report's episodes show how."

    if (metrics.get("flat_groups") or 0) >= MOSTLY_FLAT:
        yield (
            "Nearly all groups are flat: a prompt's answers get equal rewards, so there is nothing to compare. "
            "The prompts may be too easy or too hard; or raise --samples_per_prompt or --temperature."
        )

    if metrics["clipped_share"] > 0.5:
        yield (
            "Most scores are clipped, which erases their differences. The actor may be exploiting the reward model; "
            "if its answers are good, pass a higher --clip_reward_value."
        )

    answer_counts = Counter(tuple(sample.answer) for sample in samples)
    if len(samples) > 3 and max(answer_counts.values()) >= 0.9 * len(samples):
        yield (
            "Nearly all answers are identical: the actor has collapsed, or does not sample. "
            "Raise --kl_ctl or --temperature, and leave out --greedy."
        )

    if metrics["stopped_share"] == 0 and config.missing_eos_penalty != 0:
        yield (
            "Answers never stop before --max_answer_seq_len; the actor may never have learned its EOS. "
            "Try --stop_strings, --eos_token or --missing_eos_penalty (0 if fixed lengths are intended)."
        )

    kl_limit = max(RUNAWAY_KL, RUNAWAY_KL_PER_TOKEN * metrics["answer_len"], 3 * (config.target_kl or 0))
    if (metrics["kl"] or 0) > kl_limit:
        yield (
            "The KL is running away, so the actor may be exploiting the reward. "
            "Raise --kl_ctl, set --target_kl, or lower the actor's learning rate."
        )

    if metrics["logprob_gap"] > LARGE_GAP:
        yield (
            "There is a large gap between the sampler's and the trainer's log-probs (logprob_gap), "
            "probably from rounding in 16 bits. Try --dtype fp16 or fp32."
        )


class Health:
    """Watches a run's updates, and warns of the symptoms that persist."""

    def __init__(self, config: RLConfig, updates: int) -> None:
        self.config = config
        self.patience = min(PATIENCE, updates)
        self.recent: deque[list[str]] = deque(maxlen=self.patience)  # the symptoms of each of the last updates

    def check(self, samples: list[Experience], metrics: dict[str, Any]) -> None:
        distinct_samples = list(dict.fromkeys(samples))
        latest = list(symptoms(self.config, distinct_samples, metrics))
        self.recent.append(latest)
        if len(self.recent) < self.patience:
            return
        for symptom in latest:
            if all(symptom in update for update in self.recent):
                log.warn(symptom)
