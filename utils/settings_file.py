"""--config: flags in a YAML file, one to a line."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dschat.utils.command_line import PATH_FLAG
from dschat.utils.errors import UserError, brief

SWITCH = {**dict.fromkeys(("true", "yes", "on"), True), **dict.fromkeys(("false", "no", "off"), False)}


class Setting(NamedTuple):
    texts: list[str]  # as they would follow the flag on a command line
    place: str

    def as_switch(self) -> bool:
        if (state := SWITCH.get(" ".join(self.texts).lower())) is None:
            raise UserError(f"{self.place} takes true or false, not {' '.join(self.texts)!r}.")
        return state


def _text(node: yaml.Node, place: str) -> str:
    """As it was typed, since YAML's own types would read `no` as false, and 1e-6 as no number."""
    if isinstance(node, yaml.SequenceNode):
        raise UserError(f"{place} has a list inside a list.")
    if isinstance(node, yaml.MappingNode):
        if not place.endswith("_kwargs"):
            raise UserError(f"{place} holds a mapping. Give each flag a line of its own, and quote text with braces.")
        return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
    return node.value


def read_settings(file: str) -> dict[str, Setting]:
    """By flag, without its dashes. One that is null is left out."""
    try:
        root = yaml.compose(Path(file).read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"--config {file} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"--config {file}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"--config {file} is not YAML in UTF-8: {brief(error)}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config {file} must hold lines like `max_steps: 100`, one for each flag.")
    settings = {}
    for key, node in root.value:
        name = str(key.value).lstrip("-").replace("-", "_")
        place = f"{file}, line {key.start_mark.line + 1}: {name}"
        if name in settings:
            raise UserError(f"{place} is set for the second time.")
        if not node.tag.endswith(":null"):
            parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
            settings[name] = Setting([_text(part, place) for part in parts], place)
    return settings


def from_anywhere(name: str, value: str) -> str:
    """A flag's value with its relative paths made whole. Hub ids, and the name in file.py:name, stay as they are."""
    if not PATH_FLAG.search(name):
        return value
    value = os.path.expanduser(value)
    if name.endswith(("_output_path", "tensorboard_path", "output_dir")):
        return os.path.abspath(value)
    parts = value.split(":")
    is_name = [index == 1 and parts[0].endswith(".py") for index in range(len(parts))]
    is_path = [os.path.exists(part) or os.path.exists(part.rpartition("@")[0]) for part in parts]  # FOLDER@SPLIT
    return ":".join(os.path.abspath(p) if is_path[n] and not is_name[n] else p for n, p in enumerate(parts))


def settings_text(values: Mapping[str, Any], comment: str) -> str:
    def plain(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(name, part) for part in value]
        return value if isinstance(value, int | float | None) else from_anywhere(name, str(value))

    body = yaml.safe_dump({name: plain(name, v) for name, v in values.items()}, sort_keys=False, allow_unicode=True)
    return f"# {comment}\n{body}"
