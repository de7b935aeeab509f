"""--config: flags in a YAML file, one to a line."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dschat.utils.errors import UserError, brief
from dschat.utils.flags.command_line import PATH_FLAG
from dschat.utils.user_code import IN_PYTHON

SWITCH = {**dict.fromkeys(("true", "yes", "on"), True), **dict.fromkeys(("false", "no", "off"), False)}
MOST_BYTES = 2**20  # of a file, and of what its aliases repeat
MOST_DEPTH = 20
DEFAULTS_KEY = "defaults_of_"  # with a command's name, it lists the settings that a run took as its defaults


class Setting(NamedTuple):
    """A flag's value from a file or from a keyword, and the place that an error names."""

    texts: list[str]  # as they would follow the flag on a command line
    place: str
    is_default: bool = False

    def as_switch(self) -> bool:
        state = SWITCH.get(" ".join(self.texts).lower())
        if state is None:
            raise UserError(f"{self.place} takes true or false, not {' '.join(self.texts)!r:.60}.")
        return state


def _text(node: yaml.Node, place: str) -> str:
    """A value as it was typed, since YAML's own types would read `no` as false, and 1e-6 as no number."""
    if isinstance(node, yaml.SequenceNode):
        raise UserError(f"{place} has a list inside a list.")
    if not isinstance(node, yaml.MappingNode):
        return node.value
    if not place.endswith("_kwargs"):
        raise UserError(f"{place} holds a mapping. Give each flag a line of its own, and quote text with braces.")
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{place} cannot be read: {brief(error)}. Put quotes around dates and long numbers.") from None


def _check_limits(file: str, content: bytes) -> None:
    """Works on the parser's events, since composing them would recurse, and a few aliases can stand for gigabytes."""
    size = 0
    open_nodes: list[tuple[str | None, int]] = []  # each one's anchor, and the size at its start
    sizes: dict[str | None, int] = {}  # by anchor
    events: Iterator[Any] = yaml.parse(content, yaml.SafeLoader)
    for event in events:
        place = f"--config {file}, line {event.start_mark.line + 1}"
        if getattr(event, "tag", None):
            raise UserError(f"{place} has the YAML tag {event.tag!r:.60}. Remove it, or put quotes around the text.")
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise UserError(f"{place} has an alias inside the value that it stands for.")
            size += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = size - start
        if len(open_nodes) > MOST_DEPTH:
            raise UserError(f"{place} nests deeper than the limit of {MOST_DEPTH} levels.")
        if size > MOST_BYTES:
            raise UserError(f"{place}: with its aliases, the file is larger than the limit of {MOST_BYTES:,} bytes.")


def _root_of(file: str) -> yaml.MappingNode:
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UserError(f"--config {file} is larger than the limit of {MOST_BYTES:,} bytes.")
        _check_limits(file, content)
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"--config {file} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"--config {file}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"--config {file} is not YAML in UTF-8: {brief(error)}") from None
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UserError(f"--config {file} must hold lines like `max_steps: 100`, one for each flag.")
    return root


def read_settings(file: str, command: str = "") -> dict[str, Setting]:
    """By flag, without its dashes. One that is null is left out, as are the defaults of any other command."""
    settings = {}
    for key, node in _root_of(file).value:
        name = key.value.lstrip("-").replace("-", "_")
        place = f"{file}, line {key.start_mark.line + 1}: {name:.80}"
        if name in settings:
            raise UserError(f"{place} is set for the second time.")
        if not node.tag.endswith(":null"):
            parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
            settings[name] = Setting([_text(part, place) for part in parts], place)
    for key in [name for name in settings if name.startswith(DEFAULTS_KEY)]:
        for name in settings.keys() & settings.pop(key).texts:
            if key == DEFAULTS_KEY + command:
                settings[name] = settings[name]._replace(is_default=True)
            else:
                del settings[name]
    return settings


def from_anywhere(name: str, value: str) -> str:
    """A flag's value with its relative paths made whole. Hub ids, and the name in file.py:name, stay as they are."""
    if not PATH_FLAG.search(name):
        return value
    value = os.path.expanduser(value)
    if name.endswith(("_output_path", "tensorboard_path", "output_dir")):
        return os.path.abspath(value)
    parts = value.split(":")
    if name.endswith(("_function", "tools", "environment", "agent")) and not parts[0].endswith(".py"):
        return value  # module:name
    for index, part in enumerate(parts):
        is_name = index == 1 and parts[0].endswith((".py", IN_PYTHON))
        is_path = os.path.exists(part) or os.path.exists(part.rpartition("@")[0])  # FOLDER@SPLIT
        if is_path and not is_name:
            parts[index] = os.path.abspath(part)
    return ":".join(parts)


def settings_text(values: Mapping[str, Any], given: Collection[str], command: str, comment: str) -> str:
    def plain(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(name, part) for part in value]
        return value if isinstance(value, int | float | None) else from_anywhere(name, str(value))

    def lines(names: list[str]) -> str:
        chosen = {name: plain(name, values[name]) for name in names}
        return yaml.safe_dump(chosen, sort_keys=False, allow_unicode=True) if names else ""

    defaults = [name for name in values if name not in given]
    listed = yaml.safe_dump({DEFAULTS_KEY + command: defaults}, default_flow_style=None, width=110)
    return (
        f"# {comment}\n{lines([name for name in values if name in given])}\n"
        f"# The defaults that it used\n{lines(defaults)}\n"
        f"# Other commands pass these over. One that follows from a flag gives way if you change that.\n{listed}"
    )
