"""The flags that a resumed run takes over from the stored one."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from dschat.utils.digests import manifest_checksum
from dschat.utils.migrations import stored_flags

MANIFEST = "checkpoint.json"
FINISHED = "finished.json"
EVAL_STATE = "eval-state/progress.json"  # what `dschat eval` and `dschat sample` resume from
ANSWERING_COMMANDS = ("eval", "sample")
# A resumed run takes none of these over.
NOT_KEPT = (
    # These belong to one start.
    "resume",
    "status_file",
    "local_rank",
    "max_runtime",
    "output_dir",
    "data_output_path",
    # These belong to one machine.
    "micro_batch_tokens",
    "recompute_layers",
    "offload_inputs",
    "tile_tokens",
    "rollout_batch_size",
    "gpu_memory_gib",
    "host_memory_gib",
    "skip_memory_check",
    # These make dschat run code.
    "trust_remote_code",
    "reward_function",
    "tools",
    "environment",
    "agent",
)


def _checkpoints_newest_first(folder: Path) -> list[Path]:
    steps = {}
    for path in folder.glob("checkpoints/step-*"):
        number = path.name.removeprefix("step-")
        if number.isdigit():
            steps[path] = int(number)
    return sorted(steps, key=lambda path: steps[path], reverse=True)


def newest_manifest(folder: Path, command: str) -> dict[str, Any]:
    """Returns the newest intact manifest that has flags: a checkpoint's, or else the finished run's."""
    files = [checkpoint / MANIFEST for checkpoint in _checkpoints_newest_first(folder)]
    files = [folder / EVAL_STATE] if command in ANSWERING_COMMANDS else [*files, folder / FINISHED]
    for file in files:
        with suppress(OSError, ValueError, AttributeError):  # Resuming says later what is damaged.
            manifest = json.loads(file.read_bytes())
            is_intact = manifest.get("checksum") in (None, manifest_checksum(manifest))
            if is_intact and "flags" in manifest:
                return manifest
    return {}


def _is_kept(name: str, value: Any) -> bool:
    names_code = name.endswith("data_path") and ".py:" in str(value)
    return name not in NOT_KEPT and not names_code


def kept_flags(folder: Path, command: str) -> dict[str, Any]:
    """Returns the flags that a resumed run keeps. There are none if this folder holds no run of that command."""
    manifest = newest_manifest(folder, command)
    if manifest.get("identity", {}).get("command") != command:
        return {}
    flags = manifest["flags"] if command in ANSWERING_COMMANDS else stored_flags(manifest)
    return {name: value for name, value in flags.items() if _is_kept(name, value)}
