"""Each training command's flags, and the class that turns them into a workload without loading weights."""

from typing import Any

from dschat.step1_supervised_finetuning.main import SFT, SFTConfig
from dschat.step2_dpo_finetuning.main import DPO, DPOConfig
from dschat.step2_reward_model.main import RewardConfig, RewardModelling
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.inputs import Inputs
from dschat.utils.config import RunConfig

RECIPES: dict[str, tuple[type[RunConfig], Any]] = {
    "sft": (SFTConfig, SFT),
    "reward": (RewardConfig, RewardModelling),
    "dpo": (DPOConfig, DPO),
    "rlhf": (RLHFConfig, Inputs),
}
