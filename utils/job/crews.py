"""Many long calls of one user's function at once: in threads of this process, or in workers that can be killed."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from dschat.utils.job import ending
from dschat.utils.job.background import Lane
from dschat.utils.job.callers import InWorker, guard, mark_as_users_call
from dschat.utils.job.calls import Call, Returned, SideBySide, Signature, select_ranks_card
from dschat.utils.user_code import UserCode

CALLS_A_WORKER = 64  # Past this, another worker is started, if one may be.


class Ended(NamedTuple):
    """A call that no longer runs. With no outcome, it was abandoned."""

    number: int
    returned: Returned | None
    may_be_innocent: bool = False  # Its worker has died or frozen, and had other calls too.


class Crew(Protocol):
    """Runs calls that the caller has numbered. None of its methods waits for a call."""

    signature: Signature

    def start(self, number: int, call: Call, alone: bool) -> bool:
        """Says whether there was room for it. One that runs `alone` shares its fate with no other."""

    def abandon(self, number: int) -> None: ...

    def collect(self) -> list[Ended]: ...


class ThreadCrew:
    """A call that holds Python's global lock for `patience` seconds ends the process with `when_frozen`."""

    def __init__(self, function: Callable[..., Any], patience: float, when_frozen: str) -> None:
        self.signature = Signature.of(function)
        self._calls = SideBySide([function], self._prepare)
        self._guard = guard()
        self._order = {"seconds": patience, "message": when_frozen, "status_file": ending.status_file()}
        self._watches: dict[int, ExitStack] = {}  # of the calls that run
        self._ended = SimpleQueue[Ended]()

    @staticmethod
    def _prepare() -> None:
        select_ranks_card()
        mark_as_users_call()

    def start(self, number: int, call: Call, alone: bool) -> bool:
        self._watches[number] = ExitStack()
        self._watches[number].enter_context(self._guard.watching(self._order))
        self._calls.start(number, call, lambda returned: self._ended.put(Ended(number, returned)))
        return True

    def abandon(self, number: int) -> None:
        self._calls.abandon(number, acknowledge=lambda: None)
        self._ended.put(Ended(number, None))

    def collect(self) -> list[Ended]:
        found = []
        for _ in range(self._ended.qsize()):
            ended = self._ended.get()
            if ended.number in self._watches:
                self._watches.pop(ended.number).close()
                found.append(ended)
        return found


class _BusyWorker(InWorker):
    """A worker that takes orders while its calls run."""

    def __init__(self, code: UserCode, patience: float) -> None:
        super().__init__(code)
        self.signature = self.signatures()[0]
        self.running: set[int] = set()
        self.is_reserved = False  # for the one call that it runs
        self.is_lost = False
        self._patience = patience
        self._deadlines: dict[int, float] = {}  # by which it must have abandoned each of these calls
        self._sender = Lane()  # A worker that is frozen reads nothing, and a full pipe would hold up the rank.

    def order(self, number: int, call: Call | None) -> None:
        if call:
            self.running.add(number)
        else:
            self._deadlines[number] = time.monotonic() + self._patience
        self._sender.submit(partial(self._pipe.send, (number, call)))

    def collect(self) -> list[Ended]:
        found = []
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                number, returned = self._pipe.recv()
                self._deadlines.pop(number, None)
                if number in self.running:
                    self.running.remove(number)
                    found.append(Ended(number, returned))
        is_frozen = any(deadline < time.monotonic() for deadline in self._deadlines.values())
        has_died = self._process.poll() is not None
        if is_frozen or has_died:
            self.is_lost = True
            self._stop()
            returned = (
                Returned(problem=f"ended its worker with status {self._process.returncode}") if has_died else None
            )
            found += [Ended(number, returned, may_be_innocent=not self.is_reserved) for number in sorted(self.running)]
        return found


class WorkerCrew:
    """Up to `most` workers. One that takes more than `patience` seconds to abandon a call is killed."""

    def __init__(self, code: UserCode, most: int, patience: float) -> None:
        self._new_worker = partial(_BusyWorker, code, patience)
        self._most = most
        self._workers = [self._new_worker()]
        self.signature = self._workers[0].signature

    def start(self, number: int, call: Call, alone: bool) -> bool:
        usable = [worker for worker in self._workers if not (worker.running and (alone or worker.is_reserved))]
        worker = min(usable, key=lambda worker: len(worker.running), default=None)
        if (not worker or len(worker.running) >= CALLS_A_WORKER) and len(self._workers) < self._most:
            worker = self._new_worker()
            self._workers.append(worker)
        if not worker:
            return False
        worker.is_reserved = alone
        worker.order(number, call)
        return True

    def abandon(self, number: int) -> None:
        for worker in self._workers:
            if number in worker.running:
                worker.order(number, None)

    def collect(self) -> list[Ended]:
        found = [ended for worker in self._workers for ended in worker.collect()]
        self._workers = [worker for worker in self._workers if not worker.is_lost]
        return found
