"""When checkpoints are written: between updates, and from the last finished update when a run cannot go on."""

import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dschat.utils import log
from dschat.utils.engine.pieces import Resumable
from dschat.utils.errors import Diverged, RunError
from dschat.utils.job import ranks, rescue, watchdog
from dschat.utils.job.rescue import Gather, Rescued
from dschat.utils.runtime import checkpoints
from dschat.utils.runtime.progress_files import snapshot

LAG_S = 2.0  # for a rank that is about to finish the update after which another has failed


class Boundary(NamedTuple):
    """What the next update will change before it reaches the weights, as it stood when the last one ended."""

    manifest: dict[str, Any]
    progress: dict[str, Any]
    counters: list[dict[str, Any]]


class Saver:
    """Writes a run's checkpoints. `description` gives the part of the manifest that no update changes."""

    def __init__(
        self,
        folder: Path,
        parts: Mapping[str, Resumable],
        *,
        keep: int,
        description: Callable[[], dict[str, Any]],
        saved_step: int,
    ) -> None:
        self.folder = folder
        self.parts = parts
        self.keep = keep
        self.description = description
        self.saved_step = saved_step
        self._boundary = Boundary({}, {}, [])
        self._has_failed = False
        self._saved_at = time.monotonic()

    def _counters(self) -> list[dict[str, Any]]:
        return [part.counters() for part in self.parts.values()]

    def mark(self, manifest: dict[str, Any], progress: dict[str, Any]) -> None:
        self._boundary = Boundary(manifest, snapshot(progress), self._counters())

    def save(self) -> None:
        watchdog.enter("saving a checkpoint")
        with rescue.weights_at_rest:
            self._has_failed = True
            log.say(f"Saved the checkpoint {self._write(self._boundary, ranks.gather)}.")
            self._has_failed = False
        self._saved_at = time.monotonic()

    def is_due(self, within_s: float) -> bool:
        return bool(ranks.maximum(time.monotonic() - self._saved_at >= within_s))

    def save_if_there_is_room(self, needed_bytes: float) -> None:
        """Saves a checkpoint that nobody has asked for, and which must therefore never end the run."""
        if self._boundary.manifest["step"] == self.saved_step:
            return
        self._saved_at = time.monotonic()
        problem = f"it needs {needed_bytes / 2**30:.3g} GiB of free disk, with the models that are still to be saved."
        if not ranks.maximum(shutil.disk_usage(self.folder).free < needed_bytes):
            try:
                return self.save()
            except Diverged:
                raise
            except RunError as error:
                self._has_failed = False
                problem = str(error)
        log.warn(f"The run goes without a new checkpoint, which a kill or a longer run would need: {problem}")

    def _write(self, boundary: Boundary, gather: Gather) -> Path:
        manifest = self.description() | boundary.manifest
        keep = sys.maxsize if manifest["doubts"] else self.keep  # weights that may have diverged displace no others
        folder = checkpoints.save_checkpoint(
            self.folder, manifest, self.parts, boundary.progress, keep=keep, gather=gather
        )
        self.saved_step = manifest["step"]
        return folder

    def advice(self) -> str:
        if not self.saved_step:
            return "There is no checkpoint."
        return f"Pass --resume to go on from the checkpoint of update {self.saved_step}."

    def rescue(self, gather: Gather) -> Rescued:
        """Saves the last finished update. This runs in a thread of its own, and the main thread may be anywhere."""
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
        deadline = time.monotonic() + (LAG_S if ranks.count() > 1 else 0)
        while rescue.weights_at_rest.acquire(timeout=LAG_S):
            boundary = self._boundary
            if boundary.counters == self._counters():
                return boundary
            rescue.weights_at_rest.release()
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return None
