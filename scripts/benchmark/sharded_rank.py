"""One rank of `sharded.py`. Its first argument is the file for the bytes."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from dschat.step3_rlhf_finetuning.main import main
from dschat.utils.engine import on_shards
from dschat.utils.rollout.slots import Slots


def counting_bytes(flags: list[str], file: Path) -> None:
    step = Slots.step
    ranks = int(os.environ["WORLD_SIZE"])
    received = list[int]()
    last_step = list[int]()

    def counted(collective: Callable[..., Tensor], times: int) -> Callable[..., Tensor]:
        def call(*arguments: Any) -> Tensor:
            result = collective(*arguments)
            received.append(times * result.nbytes * (ranks - 1) // ranks)
            return result

        return call

    def afresh(*arguments: Any) -> None:
        received.clear()
        step(*arguments)
        last_step[:] = received

    for owner, name in ((on_shards, "_all_gather"), (on_shards.ShardedMatrix, "look_up")):
        times = 2 if name == "look_up" else 1  # an all-reduce goes twice
        setattr(owner, name, counted(getattr(owner, name), times=times))
    with patch.object(Slots, "step", afresh):
        main(flags)
    if os.environ["RANK"] == "0":
        file.write_text(json.dumps({"bytes": sum(last_step)}))


if __name__ == "__main__":
    counting_bytes(sys.argv[2:], Path(sys.argv[1]))
