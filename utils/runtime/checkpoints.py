"""Resume checkpoints. docs/long-runs.md describes the format."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor

from dschat.utils import log
from dschat.utils.errors import RunError, UserError, brief
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.files.source import read_tensors
from dschat.utils.model.files.weight_files import write_shards

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


class Resumable(Protocol):
    def weights(self) -> Iterator[tuple[str, Tensor]]: ...
    def load_weights(self, weights: dict[str, Tensor]) -> None: ...
    def rank_state(self) -> dict[str, Any]: ...
    def load_rank_state(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        manifest = json.loads((self.folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.folder} has format version {manifest['format_version']}, and this dschat reads up to "
                f"{FORMAT_VERSION}. Upgrade dschat."
            )
        return manifest

    @property
    def is_whole(self) -> bool:
        try:
            return all((self.folder / name).stat().st_size == size for name, size in self.manifest["files"].items())
        except (OSError, json.JSONDecodeError, KeyError):
            return False

    def weights(self, role: str) -> dict[str, Tensor]:
        files = sorted((self.folder / role).glob("*.safetensors"))
        return {name: tensor for file in files for name, tensor in read_tensors(file).items()}

    def restore(self, parts: Mapping[str, Resumable]) -> dict[str, Any]:
        """Returns the recipe's own state."""
        own = torch.load(self.folder / f"rank-{ranks.rank()}.pt", "cpu", weights_only=True, mmap=True)
        for role, part in parts.items():
            part.load_weights(self.weights(role))
            part.load_rank_state(own[role])
        return json.loads((self.folder / "progress.json").read_bytes())


def list_checkpoints(output_dir: Path) -> list[Checkpoint]:
    """Oldest first."""
    folders = [folder for folder in output_dir.glob("checkpoints/*") if re.fullmatch(r"step-\d+", folder.name)]
    return [Checkpoint(folder) for folder in sorted(folders, key=lambda folder: int(folder.name[5:]))]


def newest_whole(output_dir: Path) -> Checkpoint | None:
    checkpoints = list_checkpoints(output_dir)
    for checkpoint in reversed(checkpoints):
        if checkpoint.is_whole:
            return checkpoint
        log.warn(f"{checkpoint.folder} is incomplete or damaged, and is passed over.")
    if checkpoints:
        raise UserError(
            f"No checkpoint in {output_dir / 'checkpoints'} is whole. Move that folder away to start afresh."
        )
    return None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _discard(folder: Path) -> None:
    """Renamed first, so that a kill half-way leaves nothing that looks like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".discarded")))


def save_checkpoint(
    output_dir: Path, manifest: dict[str, Any], parts: Mapping[str, Resumable], progress: dict[str, Any], keep: int
) -> Path:
    watchdog.enter("saving a checkpoint")
    final = output_dir / "checkpoints" / f"step-{manifest['step']}"
    partial, is_first = final.with_suffix(".partial"), ranks.rank() == 0
    try:
        if is_first:
            for leftover in [*final.parent.glob("step-*.partial"), *final.parent.glob("step-*.discarded")]:
                shutil.rmtree(leftover)
            partial.mkdir(parents=True)
            (partial / "progress.json").write_text(json.dumps(progress))
        ranks.barrier()
        if not partial.exists():
            raise UserError(f"Rank {ranks.rank()} does not see {partial}. All nodes must share --output_dir.")
        for role, part in parts.items():
            write_shards(part.weights(), partial / role if is_first else None)
        own = partial / f"rank-{ranks.rank()}.pt"
        torch.save({role: part.rank_state() for role, part in parts.items()}, own)
        _flush(own)
        ranks.barrier()
        if is_first:
            _publish(partial, final, manifest)
    except (OSError, SafetensorError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        free = shutil.disk_usage(output_dir).free / 2**30
        shutil.rmtree(partial, ignore_errors=True)
        raise RunError(
            f"The checkpoint {final} could not be written, with {free:.1f} GiB of disk free: {brief(error)}. "
            "Earlier checkpoints are intact; make room and pass --resume."
        ) from None
    if is_first:
        earlier = [
            old for old in list_checkpoints(output_dir) if old.is_whole and old.manifest["step"] <= manifest["step"]
        ]
        for old in earlier[:-keep]:
            _discard(old.folder)
    ranks.barrier()
    return final


def _publish(partial: Path, final: Path, manifest: dict[str, Any]) -> None:
    sizes = {str(file.relative_to(partial)): file.stat().st_size for file in partial.rglob("*") if file.is_file()}
    (partial / MANIFEST).write_text(
        json.dumps({"format_version": FORMAT_VERSION, **manifest, "files": sizes}, indent=1)
    )
    for path in [*partial.rglob("*"), partial]:
        _flush(path)
    if final.exists():  # a damaged one, which resuming passed over
        _discard(final)
    partial.rename(final)
    _flush(final.parent)
