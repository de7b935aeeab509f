"""When checkpoints are written: between updates, and from the last finished update when a run cannot go on."""

import pickle
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dschat.utils import log
from dschat.utils.errors import RunError
from dschat.utils.job import ranks, rescue, watchdog
from dschat.utils.job.rescue import Gather, Rescued
from dschat.utils.runtime import checkpoints

LAG_S = 2.0  # for a rank that is about to finish the update after which another has failed


class Boundary(NamedTuple):
    """What the next update will change before it reaches the weights, as it stood when the last one ended."""

    manifest: dict[str, Any]
    progress: bytes
    counters: list[dict[str, Any]]


class Saver:
    def __init__(
        self, folder: Path, parts: Mapping[str, checkpoints.Resumable], keep: int,
        description: Callable[[], dict[str, Any]], saved_step: int,
    ) -> None:  # fmt: skip
        """`description` gives the part of the manifest that no update changes."""
        self.folder, self.parts, self.keep, self.description = folder, parts, keep, description
        self.saved_step = saved_step
        self._boundary = Boundary({}, b"", [])
        self._has_failed = False

    def _counters(self) -> list[dict[str, Any]]:
        parts: list[Any] = list(self.parts.values())
        return [part.counters() for part in parts if checkpoints.is_portable(part)]

    def mark(self, manifest: dict[str, Any], progress: dict[str, Any]) -> None:
        self._boundary = Boundary(manifest, pickle.dumps(progress), self._counters())

    def save(self) -> None:
        watchdog.enter("saving a checkpoint")
        with rescue.weights_at_rest:
            self._has_failed = True
            log.say(f"Saved the checkpoint {self._write(self._boundary, ranks.gather)}.")
            self._has_failed = False

    def _write(self, boundary: Boundary, gather: Gather) -> Path:
        manifest, progress = self.description() | boundary.manifest, pickle.loads(boundary.progress)
        keep = sys.maxsize if manifest["doubts"] else self.keep  # weights that may have diverged displace no others
        folder = checkpoints.save_checkpoint(self.folder, manifest, self.parts, progress, keep, gather)
        self.saved_step = manifest["step"]
        return folder

    def advice(self) -> str:
        if not self.saved_step:
            return "There is no checkpoint."
        return f"Pass --resume to go on from the checkpoint of update {self.saved_step}."

    def rescue(self, gather: Gather) -> Rescued:
        """It runs in a thread of its own, and the main thread may be anywhere."""
        boundary = None if self._has_failed else self._hold_boundary()
        try:
            steps = gather(boundary and boundary.manifest["step"])
            if boundary is None or len(set(steps)) > 1:
                why = "" if self._has_failed else "The weights were between two updates, and could not be saved. "
                return Rescued(False, why + self.advice())
            if boundary.manifest["step"] not in (self.saved_step, boundary.manifest["skipped_updates"]):
                self._write(boundary, gather)
            return Rescued(True, self.advice())
        except RunError as error:
            return Rescued(False, f"Saving failed too: {str(error).rstrip('.')}. {self.advice()}")
        finally:
            if boundary:
                rescue.weights_at_rest.release()

    def _hold_boundary(self) -> Boundary | None:
        """The last boundary, if the weights still stand there. They then stay so until the lock is released."""
        deadline = time.monotonic() + LAG_S * (ranks.count() > 1)
        while all(map(checkpoints.is_portable, self.parts.values())) and rescue.weights_at_rest.acquire(timeout=LAG_S):
            if (boundary := self._boundary).counters == self._counters():
                return boundary
            rescue.weights_at_rest.release()
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return None
