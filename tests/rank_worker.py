"""One of the ranks of `two_ranks.py`. It runs each case that comes over its pipe, and answers with what it saw."""

import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import own_loops
import remembered
import tiny
import torch
import torch.distributed as dist

from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks
from dschat.utils.plan import planner


def gather_each_token():
    ways = planner.ChunkChooser._ways_to_decode
    return patch.object(planner.ChunkChooser, "_ways_to_decode", lambda *a: [w for w in ways(*a) if not w.on_shards])


def poison_second_gradient():
    """On the last rank alone, with a finite loss."""
    backward, updates = Trained.backward, []

    def poisoned(self, loss, last):
        updates.extend([self] * last)
        if last and updates.count(self) == 2 and ranks.rank() == ranks.count() - 1:
            loss = loss + 0
            loss.register_hook(lambda gradient: gradient * torch.nan)
        backward(self, loss, last)

    return patch.object(Trained, "backward", poisoned)


def allow_fp16():
    return patch.object(type(zero.library().get_accelerator()), "is_fp16_supported", lambda _: True)


def run_case(case):
    tiny.set_old_objects_aside()
    log.start_afresh()
    torch.manual_seed(0)
    with remembered.start_up(), ExitStack() as stack:
        for twist in case["twists"]:
            stack.enter_context(globals()[twist]())
        spies = [
            stack.enter_context(patch.object(dist, name, wraps=getattr(dist, name)))
            for name in ("all_gather", "all_gather_into_tensor")
        ]
        zero.join_job(600)
        backend = zero.library().comm.comm.cdb
        spies.append(
            stack.enter_context(patch.object(backend, "all_gather_function", wraps=backend.all_gather_function))
        )
        if hasattr(own_loops, case["command"]):
            getattr(own_loops, case["command"])(own_loops.parse(case["argv"]))
        else:
            tiny.run(case["command"], *case["argv"])
        return {"gathers": sum(spy.call_count for spy in spies)}


def serve(pipe):
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return ranks.leave_job()
        pipe.send(run_case(case))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
