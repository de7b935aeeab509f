"""Frozen dataclasses that double as command lines: one field is one flag."""

import argparse
import difflib
import math
import os
import re
import types
import typing
from collections.abc import Sequence
from dataclasses import MISSING, Field, asdict, dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self

from dschat.utils.errors import UserError

PATH_FLAG = re.compile(r"path|_(dir|file|function|model|dataset_name)$|^(chat_template|checkpoint|output|runs)$")
TRAINER_FLAGS = {
    "--fsdp": "--zero_stage 3",
    "--fsdp_config": "--zero_stage 3",
    "--fsdp_transformer_layer_cls_to_wrap": "--zero_stage 3, which finds the layers itself",
    "--bf16": "--dtype bf16",
    "--fp16": "--dtype fp16",
    "--tf32": "--dtype",
    "--model_max_length": "--max_seq_len",
    "--warmup_steps": "--num_warmup_steps",
    "--adam_beta1": "--adam_betas",
    "--adam_beta2": "--adam_betas",
    "--save_strategy": "--save_steps",
    "--resume_from_checkpoint": "--resume",
    "--report_to": "--enable_tensorboard or --enable_wandb",
    "--logging_steps": "--print_loss",
    "--evaluation_strategy": "--eval_data_path",
    "--eval_strategy": "--eval_data_path",
}


class Topic(Enum):
    """The headings of --help, in order. In a class of flags, `_name = Topic.NAME` heads the flags below it."""

    OWN = "This recipe's own"  # those below no heading
    MODELS = "Models"
    DATA = "Data"
    FORMAT = "How the model reads a row (by default, as was saved with it)"
    REWARDS = "Rewards"
    SAMPLING = "Sampling"
    LOSS = "Loss"
    BATCHES = "Batches, and the length of the run"
    OPTIMIZER = "Optimizer"
    LORA = "LoRA"
    MEMORY = "Speed and memory"
    SAVING = "Saving, stopping and resuming"
    LOGS = "Evaluation and logs"
    LAUNCHING = "For launchers"
    NO_EFFECT = "Accepted for DeepSpeed-Chat's sake, with no effect"


def flag(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    old_name: str | None = None,
    off_switch: str | None = None,
    fixed: bool = False,
    no_effect: bool = False,
) -> Any:
    """Declares a flag; `MISSING` as the default makes it required.

    `off_switch` names an old switch that sets it to 0. A `fixed` flag may not change when a run resumes.
    With `no_effect`, the flag is accepted and the log gives `help` as the reason why it does nothing.
    """
    metadata = {"help": help, "at_least": at_least, "above": above, "at_most": at_most}
    metadata |= {"old_name": old_name, "off_switch": off_switch, "fixed": fixed, "no_effect": no_effect}
    return field(default=default, metadata=metadata)


def _at_home(value: Any) -> Any:
    """A shell leaves ~ as it is inside quotes, and after the = of a flag."""
    if isinstance(value, list):
        return list(map(_at_home, value))
    return type(value)(os.path.expanduser(value)) if isinstance(value, str | Path) else value


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        values, unknown = super().parse_known_args(args, namespace)
        vars(values).update({name: _at_home(value) for name, value in vars(values).items() if PATH_FLAG.search(name)})
        return values, unknown

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _argparse_options(annotation: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return _argparse_options(arguments[0])
    if origin is Literal:
        return {"type": type(arguments[0]), "choices": arguments}
    if origin is tuple:
        return _argparse_options(arguments[0]) | {"nargs": "*"}
    if annotation is bool:
        return {"action": "store_true"}
    return {"type": annotation, "metavar": {int: "N", float: "X"}.get(annotation, "TEXT")}


@dataclass(frozen=True, kw_only=True)
class Flags:
    command: ClassVar[str]
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    _topics: ClassVar[dict[str, Topic]] = {}

    def __init_subclass__(cls) -> None:
        topics, topic = dict(cls._topics), None
        for name, value in vars(cls).items():
            if isinstance(value, Topic):
                topic = value
            elif isinstance(value, Field) and topic:
                topics[name] = topic
        cls._topics = topics

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, limits = getattr(self, declared.name), declared.metadata
            if isinstance(value, list):
                object.__setattr__(self, declared.name, tuple(value))
            if not limits or not isinstance(value, int | float):
                continue
            if math.isnan(value):
                raise UserError(f"--{declared.name} must be a number, not {value}.")
            if limits["at_least"] is not None and value < limits["at_least"]:
                raise UserError(f"--{declared.name} must be at least {limits['at_least']}, not {value}.")
            if limits["above"] is not None and value <= limits["above"]:
                raise UserError(f"--{declared.name} must be above {limits['above']}, not {value}.")
            if limits["at_most"] is not None and value > limits["at_most"]:
                raise UserError(f"--{declared.name} must be at most {limits['at_most']}, not {value}.")

    @classmethod
    def parser(cls) -> Parser:
        required = "".join(f"--{f.name} TEXT " for f in fields(cls) if f.default is f.default_factory is MISSING)
        usage = f"%(prog)s {required}[flags]"
        parser = Parser(f"dschat {cls.command}", usage, cls.__doc__, argument_default=argparse.SUPPRESS)
        groups = {topic: parser.add_argument_group(topic.value) for topic in Topic}
        annotations = typing.get_type_hints(cls)
        for declared in sorted(fields(cls), key=lambda declared: declared.default is not MISSING):
            if not (metadata := declared.metadata):
                continue
            names = [f"--{name}" for name in (declared.name, metadata["old_name"]) if name]
            help = ("No effect: " if metadata["no_effect"] else "") + metadata["help"]
            if declared.default not in (MISSING, None, ()) and declared.default is not False:
                parts = declared.default if isinstance(declared.default, tuple) else [declared.default]
                help += f" Default: {' '.join(map(str, parts))}."
            options = _argparse_options(annotations[declared.name])
            group = groups[Topic.NO_EFFECT if metadata["no_effect"] else cls._topics.get(declared.name, Topic.OWN)]
            group.add_argument(*names, required=declared.default is MISSING, help=help.replace("%", "%%"), **options)
            if switch := metadata["off_switch"]:
                help = f"The same as --{declared.name} 0."
                group.add_argument(f"--{switch}", dest=declared.name, action="store_const", const=0.0, help=help)
        return parser

    @classmethod
    def parse(cls, argv: Sequence[str] | None = None) -> Self:
        parser = cls.parser()
        values, unknown = parser.parse_known_args(argv)
        names = [argument.partition("=")[0] for argument in unknown]
        for name in names:
            if name in TRAINER_FLAGS:
                raise UserError(
                    f"{name} is a flag of transformers' Trainer; the nearest here is {TRAINER_FLAGS[name]}. "
                    'See the table "From transformers\' Trainer" in docs/migration.md.'
                )
        if unknown:
            near = difflib.get_close_matches(names[0], [f"--{declared.name}" for declared in fields(cls)], n=1)
            parser.error(
                f"unrecognized arguments: {' '.join(unknown)}" + (f"; did you mean {near[0]}?" if near else "")
            )
        return cls(**vars(values), given=frozenset(vars(values)))

    @classmethod
    def from_args(cls, args: object, **overrides: Any) -> Self:
        """From any object with flags as attributes, such as a namespace. Those that it lacks keep their defaults."""
        values = {}
        for declared in fields(cls):
            for name in (declared.metadata.get("old_name"), declared.name):
                if name and getattr(args, name, None) is not None:
                    values[declared.name] = getattr(args, name)
        return cls(**values | overrides)

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "given"}

    def fixed_values(self) -> dict[str, Any]:
        return {f"--{f.name}": getattr(self, f.name) for f in fields(self) if f.metadata.get("fixed")}

    def notes_on_idle_flags(self) -> list[str]:
        idle = [f for f in fields(self) if f.metadata.get("no_effect") and f.name in self.given]
        return [f"--{declared.name} has no effect: {declared.metadata['help']}" for declared in idle]
