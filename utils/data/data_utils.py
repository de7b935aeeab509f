"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.data_utils`."""

from dschat.compat.data_utils import (
    DataCollatorReward,
    DataCollatorRLHF,
    MiniDataset,
    PromptDataset,
    create_prompt_dataset,
    get_unsupervised_data,
)

__all__ = [
    "DataCollatorRLHF",
    "DataCollatorReward",
    "MiniDataset",
    "PromptDataset",
    "create_prompt_dataset",
    "get_unsupervised_data",
]
