"""One rank of `sharded.py`, on whichever dschat is on the path. Its first argument is the file for the bytes."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from dschat.step3_rlhf_finetuning.main import main
from dschat.utils.memory.plan import _Chooser


def counting_bytes(flags: list[str], file: Path) -> None:
    from dschat.utils.engine import on_shards
    from dschat.utils.rollout.slots import Slots

    step, ranks, received, last_step = Slots.step, int(os.environ["WORLD_SIZE"]), list[int](), list[int]()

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

    for owner, name in ((on_shards, "_from_all"), (on_shards, "_exchanged"), (on_shards.ShardedMatrix, "look_up")):
        setattr(owner, name, counted(getattr(owner, name), times=1 + (name == "look_up")))  # an all-reduce goes twice
    with patch.object(Slots, "step", afresh):
        main(flags)
    if os.environ["RANK"] == "0":
        file.write_text(json.dumps({"bytes": sum(last_step)}))


if __name__ == "__main__":
    if "--gather_actor" in sys.argv:
        counting_bytes(sys.argv[2:], Path(sys.argv[1]))
    else:  # release 0.1 has no flag for it
        choose = _Chooser.choose
        with patch.object(_Chooser, "choose", lambda *given: replace(choose(*given), gather_actor=False)):
            main(sys.argv[2:])
