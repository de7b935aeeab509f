"""Making a model folder fit to upload: it then holds the model alone, and names no path of this machine."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from dschat.utils.runtime.output_folder import model_files

SETTINGS_FILES = ("config.json", "tokenizer_config.json", "generation_config.json", "adapter_config.json")


def copy_model(folder: Path, target: Path) -> None:
    """Copies the model's files from `folder`, and none of the run's records."""
    target.mkdir(parents=True, exist_ok=True)
    for path in model_files(folder):
        destination = target / path.name
        if destination.exists():  # It can only be a README or licence that the user has written.
            continue
        if path.is_dir():
            shutil.copytree(path, destination)
        else:
            shutil.copyfile(path, destination)


def _names_a_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not key.endswith(("_path", "_file", "_dir")):
        return False
    return os.path.isabs(value) or value.startswith((".", "~")) or os.path.exists(value)


def _without_paths(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_paths(value) for key, value in settings.items() if not _names_a_path(key, value)}


def remove_local_paths(folder: Path) -> None:
    """Rewrites the settings files of the model and of its adapter, without any entry that names a local path."""
    for model_folder in (folder, folder / "adapter"):
        for name in SETTINGS_FILES:
            file = model_folder / name
            if file.exists():
                settings = _without_paths(json.loads(file.read_bytes()))
                file.write_text(json.dumps(settings, indent=2, ensure_ascii=False), encoding="utf-8")
