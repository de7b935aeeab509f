"""Reading what earlier releases stored, in today's terms. docs/long-runs.md describes the formats.

Release 0.1 wrote version 1 of the checkpoint format at first, and version 2 later. Release 0.2 writes version 3, and
changed the defaults.
"""

import json
import re
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

Manifest = Mapping[str, Any]

# What every run did before these flags existed.
BEFORE_THEIR_FLAGS = {
    "train_experts": True,
    "hold_out": "original",
    "long_rows": "cut",
    "lora_start": "original",
    "loss_on": "all",
}
# The same, of the facts by which a checkpoint knows its run.
FACTS_BEFORE_THEIR_FLAGS = {"--rope_scaling": None, "--preference_loss": "dpo", "--sft_weight": 0.0}
# The entries that a manifest may lack, with what they stood at before they were written down.
MANIFEST_DEFAULTS: dict[str, Any] = {
    "best": None,
    "doubts": 0,
    "unrecorded": None,
    "usual_scores": None,
    "wandb_id": None,
}
# The flags that decide a run's rows.
DATA_FLAGS = (
    "data_path",
    "sft_only_data_path",
    "eval_data_path",
    "unsupervised_dataset_name",
    "data_encoding",
    "prompt_column",
    "chosen_column",
    "rejected_column",
    "prompt_template",
    "split_special_tokens",
    "eos_token",
    "tokenizer_name_or_path",
    "system_prompt",
    "chat_template",
    "chat_template_kwargs",
)


def completed_manifest(manifest: Manifest) -> dict[str, Any]:
    return MANIFEST_DEFAULTS | dict(manifest)


def completed_counters(counters: Mapping[str, Any]) -> dict[str, Any]:
    return {"steps_begun": 0, **counters}


def completed_progress(progress: Mapping[str, Any]) -> dict[str, Any]:
    """A reward model's usual scores were taken to be 0 until they were stored."""
    if "learner" not in progress:
        return dict(progress)
    return {**progress, "learner": {"usual_scores": [0.0, 0.0], **progress["learner"]}}


def _is_from_before_0_2(manifest: Manifest) -> bool:
    return "hold_out" not in manifest["flags"]


def stored_flags(manifest: Manifest) -> dict[str, Any]:
    """The flags of a stored run, with those that its release left unsaid."""
    flags = BEFORE_THEIR_FLAGS | manifest["flags"]
    if "reward_function" in flags and not isinstance(flags["reward_function"], list):  # one alone was a string
        flags["reward_function"] = [flags["reward_function"]] if flags["reward_function"] else []
    if _is_from_before_0_2(manifest):
        if not manifest.get("has_chats"):
            flags["prompt_format"] = "plain"
        if flags.get("policy_loss") == "gspo" and flags["cliprange"] == 0.2:  # the flag's default, and not in use
            del flags["cliprange"]
    return flags


def stored_name(name: str, stored: Container[str]) -> str:
    """Release 0.1 trained some image-text models as their text model alone, and stored that model's names."""
    return name if name in stored else re.sub(r"(^|(?<=\.))language_model\.", "", name)


def is_intact_in_version_1(file: Path, size: int) -> bool:
    """Version 1 has no checksums of its own, but torch's files are zip archives, which do."""
    try:
        if file.suffix == ".pt":
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        return file.stat().st_size == size
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def explains_other_digest(manifest: Manifest, written_at: float, flags: Mapping[str, Any], is_composed: bool) -> bool:
    """Whether a digest of the data may differ only because the manifest's release read those rows differently.

    Before it stored `has_chats`, that was so for all rows that are composed of more than a prompt and its answers.
    """
    if not _is_from_before_0_2(manifest):
        return False
    if is_composed and "has_chats" not in manifest:
        return True
    names = [name for name in DATA_FLAGS if name in manifest["flags"]]
    if any(manifest["flags"][name] != flags.get(name) for name in names):
        return False
    for name in names:
        if name.endswith(("_path", "_name")) and flags[name]:
            paths = [flags[name]] if isinstance(flags[name], str) else flags[name]
            if any(_was_written_after(path, written_at) for path in paths):
                return False
    return True


def _was_written_after(path: str, time: float) -> bool:
    files = [Path(path.partition(":")[0]), *Path(path).rglob("*")]
    return any(file.is_file() and file.stat().st_mtime > time for file in files)
