"""Resume checkpoints. docs/long-runs.md describes the format."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from dschat.utils import log, migrations
from dschat.utils.digests import file_digest, manifest_checksum
from dschat.utils.engine.pieces import Piece, Pieces, Resumable
from dschat.utils.engine.trained import Trained
from dschat.utils.errors import Diverged, RunError, UserError, brief
from dschat.utils.flags.resumed import MANIFEST
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.job.rescue import Gather
from dschat.utils.model.files.source import read_tensors
from dschat.utils.model.files.weight_files import flush_to_disk, write_shards
from dschat.utils.runtime.progress_files import ARRAYS, PROGRESS, read_progress, write_progress

FORMAT_VERSION = 3
INDEX = "pieces.json"


def stored_dtype(manifest: Mapping[str, Any], source_flag: str) -> torch.dtype:
    """The type in which a run held the model that this flag names. Where the manifest lists none, all had the same."""
    name = manifest.get("dtypes", {}).get(source_flag, manifest["identity"]["--dtype"])
    return getattr(torch, name.removeprefix("torch."))


@dataclass(frozen=True)
class Checkpoint:
    """A folder `checkpoints/step-N`, in any version of the format."""

    folder: Path

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("step-"))

    @cached_property
    def manifest(self) -> dict[str, Any]:
        manifest = json.loads((self.folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.folder} has format version {manifest['format_version']}, and this dschat reads up to "
                f"{FORMAT_VERSION}. Upgrade dschat."
            )
        return manifest

    def damaged_files(self, share: slice = slice(None)) -> list[str]:
        try:
            names = list(self.manifest["files"])
            if self.manifest["format_version"] > 1 and self.manifest["checksum"] != manifest_checksum(self.manifest):
                return [MANIFEST]
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return [MANIFEST]
        return [name for name in names[share] if not self._is_intact(name)]

    def _is_intact(self, name: str) -> bool:
        watchdog.beat()
        file = self.folder / name
        if self.manifest["format_version"] == 1:
            return migrations.is_intact_in_version_1(file, self.manifest["files"][name])
        try:
            return file_digest(file) == self.manifest["digests"][name]
        except OSError:
            return False

    def _tensors(self, below: str) -> dict[str, Tensor]:
        files = [name for name in self.manifest["files"] if re.fullmatch(rf"{re.escape(below)}/.*\.safetensors", name)]
        return {name: tensor for file in files for name, tensor in read_tensors(self.folder / file).items()}

    def _pieces(self, role: str) -> Pieces:
        found = defaultdict(list)
        for index in (Path(name) for name in self.manifest["files"] if Path(name).name == INDEX):
            values = self._tensors(index.parent.name)
            for name, (start, shape, dtype) in json.loads((self.folder / index).read_bytes()).items():
                found[name].append(Piece(values[name], start, shape, getattr(torch, dtype)))
        return Pieces(found).below(role)

    def weights_on_demand(self, role: str) -> Mapping[str, Tensor]:
        return self._pieces(role).below("weights") or self._tensors(role)

    def weights(self, role: str) -> dict[str, Tensor]:
        return dict(self.weights_on_demand(role))

    def restore(self, parts: Mapping[str, Resumable]) -> dict[str, Any]:
        """Loads the parts, and gives the recipe's progress."""
        counters = self.manifest.get("counters", {})
        for role, part in parts.items():
            if role in counters:
                part.load_pieces(self._pieces_for(role, part), migrations.completed_counters(counters[role]))
            else:
                self._restore_version_1(role, part)
        return migrations.completed_progress(read_progress(self.folder))

    def _pieces_for(self, role: str, part: Resumable) -> Pieces:
        """A role's pieces, under the names that its parameters have today."""
        pieces = self._pieces(role)
        stored = pieces.below("weights")
        todays_names = {migrations.stored_name(name, stored): name for name in part.parameters}

        def renamed(path: str) -> str:
            kind, _, name = path.partition("/")
            return f"{kind}/{todays_names.get(name, name)}"

        return pieces.renamed(renamed)

    def _restore_version_1(self, role: str, part: Resumable) -> None:
        weights = self.weights(role)
        part.load_weights(weights | {name: weights[migrations.stored_name(name, weights)] for name in part.parameters})
        if isinstance(part, Trained):
            states = torch.load(self.folder / f"rank-{ranks.rank()}.pt", "cpu", weights_only=True, mmap=True)
            part.load_partitions(migrations.completed_counters(states[role]))


def list_checkpoints(output_dir: Path) -> list[Checkpoint]:
    """Oldest first."""
    folders = [folder for folder in output_dir.glob("checkpoints/*") if re.fullmatch(r"step-\d+", folder.name)]
    return sorted(map(Checkpoint, folders), key=lambda checkpoint: checkpoint.step)


def newest_whole(output_dir: Path, together: bool = False) -> Checkpoint | None:
    """With `together`, every rank calls this, and reads a share of the files."""
    checkpoints = list_checkpoints(output_dir)
    share = slice(ranks.rank(), None, ranks.count())
    for checkpoint in reversed(checkpoints):
        damaged = ranks.concatenate(checkpoint.damaged_files(share)) if together else checkpoint.damaged_files()
        if not damaged:
            return checkpoint
        log.warn(f"{checkpoint.folder / damaged[0]} is missing or damaged, so that checkpoint is passed over.")
    if checkpoints:
        raise UserError(
            f"No checkpoint in {output_dir / 'checkpoints'} is whole. Move that folder away to start afresh."
        )
    return None


def set_aside_after(output_dir: Path, step: int) -> None:
    """Renames the checkpoints that resuming passed over, which must not count among the ones to keep."""
    for checkpoint in list_checkpoints(output_dir):
        if checkpoint.step > step:
            damaged = checkpoint.folder.with_suffix(".damaged")
            shutil.rmtree(damaged, ignore_errors=True)
            checkpoint.folder.rename(damaged)


def _discard(folder: Path) -> None:
    """Renamed first, so that a kill half-way leaves nothing that looks like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".discarded")))


def save_checkpoint(
    output_dir: Path,
    manifest: dict[str, Any],
    parts: Mapping[str, Resumable],
    progress: dict[str, Any],
    *,
    keep: int,
    gather: Gather = ranks.gather,
) -> Path:
    """Every rank calls this. The newest `keep` stay, and the one that `manifest` names as the best."""
    final = output_dir / "checkpoints" / f"step-{manifest['step']}"
    partial = final.with_suffix(".partial")
    is_first = ranks.rank() == 0

    def on_all_ranks(work: Callable[[], Any], takes_part: bool = True) -> list[Any]:
        """Gives each rank's result. If the work fails on any, all raise."""
        result = None
        problem: tuple[bool, str] | None = None
        try:
            result = work() if takes_part else None
        except Diverged as error:
            problem = (True, str(error))
        except (OSError, SafetensorError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
            free = f"{shutil.disk_usage(output_dir).free / 2**30:.1f} GiB of disk free"
            problem = (False, f"The checkpoint {final} could not be written, with {free}: {brief(error)}.")
        results, problems = zip(*gather((result, problem)), strict=True)
        for has_diverged, message in filter(None, problems):
            shutil.rmtree(partial, ignore_errors=True)
            raise Diverged(message) if has_diverged else RunError(message)
        return list(results)

    def prepare() -> None:
        for leftover in final.parent.glob("step-*.*"):
            if leftover.suffix in (".partial", ".discarded", ".damaged"):
                shutil.rmtree(leftover)
        partial.mkdir(parents=True)
        write_progress(progress, partial)

    def write() -> dict[str, str]:
        if not partial.exists():
            raise OSError(f"rank {ranks.rank()} does not see it, and all nodes must share --output_dir")
        rank_folder = partial / f"rank-{ranks.rank()}"
        _write_pieces(parts, rank_folder)
        written = list(rank_folder.iterdir())
        if is_first:
            written += [partial / PROGRESS, partial / ARRAYS]
        folders = {file.parent for file in written}
        flushed = in_background(lambda: list(map(flush_to_disk, [*written, *folders])))
        digests = {str(file.relative_to(partial)): file_digest(file) for file in written}  # while the disk is busy
        flushed.result()
        return digests

    def publish() -> None:
        counters = {role: part.counters() for role, part in parts.items()}
        _publish(partial, final, manifest | {"counters": counters, "is_portable": True}, digests)
        earlier = [old for old in list_checkpoints(output_dir) if old.step <= manifest["step"]]
        for old in earlier[:-keep]:
            if old.step != (manifest.get("best") or {}).get("step"):
                _discard(old.folder)

    on_all_ranks(prepare, is_first)
    digests = {name: digest for share in on_all_ranks(write) for name, digest in share.items()}
    on_all_ranks(publish, is_first)
    return final


def _write_pieces(parts: Mapping[str, Resumable], folder: Path) -> None:
    index = {}

    def values() -> Iterator[tuple[str, Tensor]]:
        for role, part in parts.items():
            for name, piece in part.pieces():
                watchdog.beat()
                on_host = piece.values.cpu()
                if name.startswith("weights/") and not on_host.sum().isfinite():
                    raise Diverged(f"The {role}'s {name.removeprefix('weights/')} is not finite: the run has diverged.")
                index[f"{role}/{name}"] = piece.start, list(piece.shape), str(piece.dtype).removeprefix("torch.")
                yield f"{role}/{name}", on_host

    write_shards(values(), folder)
    (folder / INDEX).write_text(json.dumps(index))


def _publish(partial: Path, final: Path, manifest: dict[str, Any], digests: dict[str, str]) -> None:
    files = {"files": {name: (partial / name).stat().st_size for name in digests}, "digests": digests}
    manifest = json.loads(json.dumps({"format_version": FORMAT_VERSION, **manifest, **files}))  # as it will be read
    (partial / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}, indent=1))
    flush_to_disk(partial / MANIFEST)
    flush_to_disk(partial)
    if final.exists():
        final.rename(final.with_suffix(".discarded"))
    partial.rename(final)
    flush_to_disk(final.parent)
    shutil.rmtree(final.with_suffix(".discarded"), ignore_errors=True)
