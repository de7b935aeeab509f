"""Frozen dataclasses that double as command lines: one field is one flag."""

import argparse
import difflib
import math
import types
import typing
from collections.abc import Sequence
from dataclasses import MISSING, Field, asdict, dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar, Literal, Self

from dschat.utils import log
from dschat.utils.command_line import PATH_FLAG, Parser, at_home
from dschat.utils.errors import UserError
from dschat.utils.settings_file import Setting, read_settings

CONFIG_HELP = "A YAML file of flags, such as a run's run.yaml. The command line wins; --no_NAME turns a switch off."
NOT_REPEATED = ("given", "resume", "status_file", "local_rank")  # they belong to one start of a run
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
    EPISODES = "Episodes with tools"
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
    repeats: bool = False,
) -> Any:
    """Declares a flag; `MISSING` as the default makes it required.

    `off_switch` names an old switch that sets it to 0. A `fixed` flag may not change when a run resumes.
    With `no_effect`, the flag is accepted and the log gives `help` as the reason why it does nothing.
    One that `repeats` takes several values, after one mention or over several.
    """
    metadata = {"help": help, "at_least": at_least, "above": above, "at_most": at_most}
    metadata |= {"old_name": old_name, "off_switch": off_switch, "fixed": fixed, "no_effect": no_effect}
    return field(default=default, metadata=metadata | {"repeats": repeats})


def flag_of(flags: Any, name: str, default: Any, **changes: Any) -> Any:
    """Declares a flag of the class `flags` again, in a subclass, with another default or other options."""
    return field(default=default, metadata={**flags.__dataclass_fields__[name].metadata, **changes})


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


def _suggestion(name: str, parser: Parser) -> str:
    if name in TRAINER_FLAGS:
        return f"; it is a flag of transformers' Trainer, and the nearest here is {TRAINER_FLAGS[name]}"
    near = difflib.get_close_matches(name, parser._option_string_actions, n=1)
    return f"; did you mean {near[0]}?" if near else ""


def _value_of(action: argparse.Action, setting: Setting) -> Any:
    """What the command line would have made of it."""
    if action.nargs == 0:
        return action.const if setting.as_switch() else False if action.const is True else None
    if action.nargs is None and len(setting.texts) != 1:
        raise UserError(f"{setting.place} takes one value, not a list.")
    kind: Any = action.type
    try:
        values = list(map(kind, setting.texts))
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise UserError(f"{setting.place} takes {wanted}, not {' '.join(setting.texts)!r}.") from None
    if action.choices and values[0] not in action.choices:
        raise UserError(f"{setting.place} takes one of {', '.join(map(str, action.choices))}, not {values[0]!r}.")
    values = at_home(values) if PATH_FLAG.search(action.dest) else values
    return values if action.nargs else values[0]


def _values_in(file: str, parser: Parser) -> dict[str, Any]:
    values = {}
    for name, setting in read_settings(file).items():
        if name in ("config", "help") or not (action := parser._option_string_actions.get(f"--{name}")):
            raise UserError(f"{setting.place} is no setting of {parser.prog}{_suggestion(f'--{name}', parser)}")
        if (value := _value_of(action, setting)) is not None:
            values[action.dest] = value
    return values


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
    def lists(cls, name: str) -> bool:
        """Whether --help shows that flag."""
        return True

    @classmethod
    def parser(cls) -> Parser:
        required = "".join(f"--{f.name} TEXT " for f in fields(cls) if f.default is f.default_factory is MISSING)
        usage = f"%(prog)s {required}[flags]"
        parser = Parser(f"dschat {cls.command}", usage, cls.__doc__, argument_default=argparse.SUPPRESS)
        groups = {topic: parser.add_argument_group(topic.value) for topic in Topic}
        annotations = typing.get_type_hints(cls)
        if "config" not in annotations:  # a copy of a recipe may have such a flag of its own
            groups[Topic.LAUNCHING].add_argument("--config", dest="_files", metavar="FILE", help=CONFIG_HELP)
        for declared in sorted(fields(cls), key=lambda declared: declared.default is not MISSING):
            if not (metadata := declared.metadata):
                continue
            names = [f"--{name}" for name in (declared.name, metadata["old_name"]) if name]
            help = ("No effect: " if metadata["no_effect"] else "") + metadata["help"]
            if declared.default not in (MISSING, None, ()) and declared.default is not False:
                parts = declared.default if isinstance(declared.default, tuple) else [declared.default]
                help += f" Default: {' '.join(map(str, parts))}."
            options = _argparse_options(annotations[declared.name])
            options |= {"nargs": "+", "action": "extend"} if metadata.get("repeats") else {}
            topic = Topic.NO_EFFECT if metadata["no_effect"] else cls._topics.get(declared.name, Topic.OWN)
            group, help = groups[topic], help.replace("%", "%%") if cls.lists(declared.name) else argparse.SUPPRESS
            group.add_argument(*names, required=declared.default is MISSING, help=help, **options)
            if options.get("action") == "store_true" and f"no_{declared.name}" not in annotations:
                group.add_argument(
                    f"--no_{declared.name}", dest=declared.name, action="store_false", help=argparse.SUPPRESS
                )
            if switch := metadata["off_switch"]:
                help = f"The same as --{declared.name} 0." if cls.lists(declared.name) else argparse.SUPPRESS
                group.add_argument(f"--{switch}", dest=declared.name, action="store_const", const=0.0, help=help)
        return parser

    @classmethod
    def parse(cls, argv: Sequence[str] | None = None) -> Self:
        parser, ahead = cls.parser(), Parser(f"dschat {cls.command}", add_help=False, allow_abbrev=False)
        ahead.add_argument("--config", action="append", default=[])
        files = [] if "config" in cls.__dataclass_fields__ else ahead.parse_known_args(argv)[0].config
        in_files = {name: value for file in files for name, value in _values_in(file, parser).items()}
        for action in parser._actions:
            action.required &= action.dest not in in_files
        namespace, unknown = parser.parse_known_args(argv)
        names = [argument.partition("=")[0] for argument in unknown]
        for name in names:
            if name in TRAINER_FLAGS:
                raise UserError(
                    f"{name} is a flag of transformers' Trainer; the nearest here is {TRAINER_FLAGS[name]}. "
                    'See the table "From transformers\' Trainer" in docs/migration.md.'
                )
        if unknown:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{_suggestion(names[0], parser)}")
        values = vars(namespace)
        if values.pop("_files", None) is not None and not files:
            parser.error("write --config in full")
        # A launcher's own flags are on the command line too, where its user does not see them.
        if beaten := [f"--{name}" for name, value in values.items() if in_files.get(name, value) != value]:
            log.say(f"The command line wins over {', '.join(files)} in: {', '.join(beaten)}.")
        return cls(**in_files | values, given=frozenset(in_files | values))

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

    def chosen_values(self) -> dict[str, Any]:
        """Those that were given or are not at their default, which is all that it takes to repeat a run."""
        return {
            f.name: getattr(self, f.name)
            for f in fields(self)
            if f.metadata
            and f.name not in NOT_REPEATED
            and (f.name in self.given or getattr(self, f.name) != f.default)
        }

    def fixed_values(self) -> dict[str, Any]:
        return {f"--{f.name}": getattr(self, f.name) for f in fields(self) if f.metadata.get("fixed")}

    def notes_on_idle_flags(self) -> list[str]:
        idle = [f for f in fields(self) if f.metadata.get("no_effect") and f.name in self.given]
        return [f"--{declared.name} has no effect: {declared.metadata['help']}" for declared in idle]
