"""DeepSpeed-Chat's way to add a data set: a subclass that turns rows into strings."""

from typing import Any

from dschat.utils.data.files import load_splits


class PromptRawDataset:
    """The base class of a data set that lays out its rows itself.

    Each `get_` method may return None, for a row or a data set that has no such part.
    """

    def __init__(self, output_path: str, seed: int, local_rank: int, dataset_name: str) -> None:
        self.output_path = output_path
        self.seed = seed
        self.local_rank = local_rank
        if dataset_name and "local/jsonfile" not in dataset_name:
            self.raw_datasets = load_splits(dataset_name)

    def get_train_data(self) -> Any:
        return None

    def get_eval_data(self) -> Any:
        return None

    def get_prompt(self, sample: Any) -> str | None:
        return None

    def get_chosen(self, sample: Any) -> str | None:
        return None

    def get_rejected(self, sample: Any) -> str | None:
        return None

    def get_prompt_and_chosen(self, sample: Any) -> str | None:
        return None

    def get_prompt_and_rejected(self, sample: Any) -> str | None:
        return None
