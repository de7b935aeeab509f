"""Two ranks that stay alive between cases, since starting them costs more than a case."""

import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait

import tiny

CASE_S = 600
ENDING_S = 30  # that a rank gets to end by itself


class RanksFailed(Exception):
    def __init__(self, statuses, logs):
        super().__init__(f"The ranks ended with {statuses}.\n" + "\n".join(log[-4000:] for log in logs))
        self.statuses = statuses


class TwoRanks:
    """They start with the first case, and again with the case after one that has failed.

    Each is a fresh Python, so that they differ in their hash seeds as real ranks do.
    """

    def __init__(self, folder, **environment):
        self._logs = [folder / f"rank-{rank}.log" for rank in range(2)]
        self._environment = environment
        self._processes, self._pipes = [], []

    def _start(self):
        job = self._environment | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": tiny.free_port()}
        for rank, log in enumerate(self._logs):
            ours, theirs = Pipe()
            command = [sys.executable, tiny.ROOT / "tests/rank_worker.py", str(theirs.fileno())]
            environment = tiny.fresh_environment(**job, RANK=str(rank), LOCAL_RANK=str(rank))
            with theirs, log.open("a") as stream:
                options = {"stdout": stream, "stderr": stream, "pass_fds": [theirs.fileno()]}
                self._processes.append(subprocess.Popen(command, cwd=tiny.ROOT, env=environment, **options))
            self._pipes.append(ours)

    def run(self, command, flags, *twists):
        """Gives the first rank's log and its count of gathers. `twists` name patches in `rank_worker`."""
        for log in self._logs:
            log.write_text("")
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send({"command": command, "argv": tiny.argv(**flags), "twists": twists})
            return self._answers()[0] | {"log": self._logs[0].read_text()}
        except (EOFError, OSError):
            raise RanksFailed(self.close(), [log.read_text() for log in self._logs]) from None
        except BaseException:
            self.close(patience=0)
            raise

    def _answers(self):
        answers, deadline = {}, time.monotonic() + CASE_S
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise TimeoutError
            answers |= {pipe: pipe.recv() for pipe in ready}
        return [answers[pipe] for pipe in self._pipes]

    def close(self, patience=ENDING_S):
        """Gives their exit statuses."""
        processes, pipes = self._processes, self._pipes
        self._processes, self._pipes = [], []
        for pipe in pipes:
            pipe.close()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
        return [process.wait() for process in processes]
