"""The recipe of each command that runs one."""

from dschat.step1_supervised_finetuning import main as sft
from dschat.step2_dpo_finetuning import main as dpo
from dschat.step2_reward_model import main as reward
from dschat.step3_rlhf_finetuning import evaluate, grpo, sample
from dschat.step3_rlhf_finetuning import main as rlhf
from dschat.utils.runtime.recipe import Recipe

RECIPES: dict[str, Recipe] = {
    "sft": sft.RECIPE,
    "reward": reward.RECIPE,
    "dpo": dpo.RECIPE,
    "rlhf": rlhf.RECIPE,
    "grpo": grpo.RECIPE,
    "eval": evaluate.RECIPE,
    "sample": sample.RECIPE,
}
