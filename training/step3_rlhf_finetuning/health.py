"""Signs that a run will end cleanly and have learned nothing. Each is told once, with what to try."""

from collections import Counter
from typing import Any

from dschat.utils import log
from dschat.utils.config import MOSTLY_FLAT

from .flags import RLHFConfig
from .samples import Experience

PATIENCE = 3  # updates in a row, or the whole of a shorter run
RUNAWAY_KL = 20.0
RUNAWAY_KL_PER_TOKEN = 0.25
LARGE_GAP = 0.1


def symptoms(config: RLHFConfig, samples: list[Experience], metrics: dict[str, Any]) -> dict[str, bool]:
    commonest = Counter(tuple(sample.answer) for sample in samples).most_common(1)[0][1]
    kl_limit = max(RUNAWAY_KL, RUNAWAY_KL_PER_TOKEN * metrics["answer_len"], 3 * (config.target_kl or 0))
    return {
        "The reward is constant: all answers get the same score, so there is nothing to learn. Check the reward on a "
        "few answers (--print_answers), or raise --temperature.": (
            config.has_reward and len(samples) > 1 and metrics["reward_std"] < 1e-7
        ),
        "Most answers have no score, and teach nothing: every reward function returns None for them.": (
            sum(not sample.is_scored for sample in samples) > len(samples) / 2
        ),
        "No tool is called: the actor writes no call, or --max_answer_seq_len leaves no room for a result. Look at its "
        "turns (--print_answers); it may need fine-tuning on a few episodes first.": metrics.get("tool_calls") == 0,
        "Most calls of a tool fail, or have their result cut. The report's episodes show how.": (
            metrics.get("tool_failures", 0) > metrics.get("tool_calls", 0) / 2
        ),
        "Nearly all groups are flat: a prompt's answers get equal rewards, so there is nothing to compare. The prompts "
        "may be too easy or too hard; or raise --samples_per_prompt or --temperature.": (
            (metrics.get("flat_groups") or 0) >= MOSTLY_FLAT
        ),
        "Most scores are clipped, which erases their differences; the reward model is probably not centred on 0. "
        "Raise --clip_reward_value.": metrics["clipped_share"] > 0.5,
        "Nearly all answers are identical: the actor has collapsed, or does not sample. Raise --kl_ctl or "
        "--temperature, and leave out --greedy.": len(samples) > 3 and commonest >= 0.9 * len(samples),
        "Answers never stop before --max_answer_seq_len; the actor may never have learned its EOS. Try --stop_strings, "
        "--eos_token or --missing_eos_penalty (0 if fixed lengths are intended).": (
            metrics["stopped_share"] == 0 and config.missing_eos_penalty != 0
        ),
        "The KL is running away, so the actor may be exploiting the reward. Raise --kl_ctl, set --target_kl, or lower "
        "the actor's learning rate.": (metrics["kl"] or 0) > kl_limit,
        "There is a large gap between the sampler's and the trainer's log-probs (logprob_gap), probably from rounding "
        "in 16 bits. Try --dtype fp16 or fp32.": metrics["logprob_gap"] > LARGE_GAP,
    }


class Health:
    def __init__(self, config: RLHFConfig, updates: int) -> None:
        self.config, self.patience = config, min(PATIENCE, updates)
        self.streaks: Counter[str] = Counter()

    def check(self, samples: list[Experience], metrics: dict[str, Any]) -> None:
        for message, shows in symptoms(self.config, list(dict.fromkeys(samples)), metrics).items():
            self.streaks[message] = self.streaks[message] + 1 if shows else 0
            if self.streaks[message] >= self.patience:
                log.warn(message)
