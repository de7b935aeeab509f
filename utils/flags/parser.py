"""Frozen dataclasses that double as command lines: one field is one flag."""

import argparse
import math
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, asdict, dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar, Literal, Self

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.flags import command_line
from dschat.utils.flags.command_line import PATH_FLAG, Parser, expand_home
from dschat.utils.flags.hints import hint
from dschat.utils.flags.settings_file import Setting, from_anywhere, read_settings

CONFIG_HELP = "A YAML file of flags, such as a run's run.yaml. The command line wins; --no_NAME turns a switch off."
NOT_REPEATED = ("resume", "status_file", "local_rank")  # they belong to one start of a run
NOT_FLAGS = ("given", "derived", "is_script", "is_planning")
LARGEST_NUMBER = 2**63
MOST_PROBLEMS_SHOWN = 100


class Topic(Enum):
    """The headings of --help, in order. In a class of flags, `_name = Topic.NAME` heads the flags below it."""

    OWN = "This recipe's own"  # those below no heading
    MODELS = "Models"
    DATA = "Data"
    FORMAT = "How the model reads a row (by default, as was saved with it)"
    REWARDS = "Rewards"
    EPISODES = "Episodes with tools, and agents"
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
    follows: tuple[str, ...] = (),
) -> Any:
    """Declares a flag; `MISSING` as the default makes it required.

    `off_switch` names an old switch that sets it to 0. A `fixed` flag may not change when a run resumes.
    With `no_effect`, the flag is accepted and the log gives `help` as the reason why it does nothing.
    One that `repeats` takes several values, after one mention or over several. Where a run is repeated or resumed
    with another value for a flag that this one `follows`, this one takes its default anew.
    """
    metadata = {
        "help": help,
        "at_least": at_least,
        "above": above,
        "at_most": at_most,
        "old_name": old_name,
        "off_switch": off_switch,
        "fixed": fixed,
        "no_effect": no_effect,
        "repeats": repeats,
        "follows": follows,
    }
    return field(default=default, metadata=metadata)


def flag_of(flags: Any, name: str, default: Any, **changes: Any) -> Any:
    """Declares a flag of the class `flags` again, in a subclass, with another default or other options."""
    return field(default=default, metadata={**flags.__dataclass_fields__[name].metadata, **changes})


def _argparse_options(annotation: Any) -> dict[str, Any]:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return _argparse_options(arguments[0])
    if origin is Literal:
        return {"type": type(arguments[0]), "choices": arguments}
    if origin is tuple:
        return _argparse_options(arguments[0]) | {"nargs": "*"}
    if annotation is bool:
        return {"action": "store_true"}
    return {"type": annotation, "metavar": {int: "N", float: "X"}.get(annotation, "TEXT")}


def short_name(name: str) -> str:
    """Step 3 takes the actor's flags under the names that they have in the other steps, too."""
    return name.removeprefix("actor_")


def _out_of_range(value: Any, limits: Mapping[str, Any]) -> str:
    """Why a flag cannot have this value, if that is so."""
    if not limits or not isinstance(value, int | float):
        return ""
    if isinstance(value, int) and abs(value) >= LARGEST_NUMBER:
        return "is too large a number."
    if math.isnan(value):
        return f"must be a number, not {value}."
    if limits["at_least"] is not None and value < limits["at_least"]:
        advice = " Leave it out for its default." if value == -1 else ""
        return f"must be at least {limits['at_least']}, not {value}.{advice}"
    if limits["above"] is not None and value <= limits["above"]:
        return f"must be above {limits['above']}, not {value}."
    if limits["at_most"] is not None and value > limits["at_most"]:
        return f"must be at most {limits['at_most']}, not {value}."
    return ""


def _is_same(name: str, first: Any, second: Any) -> bool:
    """A file holds whole paths, and lists for tuples."""

    def plain(value: Any) -> list[str]:
        parts = value if isinstance(value, list | tuple) else [value]
        return [from_anywhere(name, str(part)) for part in parts]

    return plain(first) == plain(second)


def _refuse_all(title: str, problems: list[str]) -> None:
    shown = "".join(f"\n  {problem}" for problem in problems[:MOST_PROBLEMS_SHOWN])
    if problems:
        raise UserError(f"{title}{shown}\n--help lists the flags, and docs/migration.md those of other trainers.")


def _value_of(action: argparse.Action, setting: Setting) -> Any:
    """What the command line would have made of a setting. It is None where that changes nothing."""
    if action.nargs == 0:
        if setting.as_switch():
            return action.const
        return False if action.const is True else None
    if action.nargs is None and len(setting.texts) != 1:
        raise UserError(f"{setting.place} takes one value, not a list.")
    kind: Any = action.type
    try:
        values = list(map(kind, setting.texts))
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise UserError(f"{setting.place} takes {wanted}, not {' '.join(setting.texts)!r:.60}.") from None
    if action.choices and values[0] not in action.choices:
        raise UserError(f"{setting.place} takes one of {', '.join(map(str, action.choices))}, not {values[0]!r:.60}.")
    values = expand_home(values) if PATH_FLAG.search(action.dest) else values
    return values if action.nargs else values[0]


def _config_files(parser: Parser, argv: Sequence[str] | None) -> list[str]:
    ahead = Parser(parser.prog, add_help=False, allow_abbrev=False)
    ahead.add_argument("--config", action="append", default=[])
    return ahead.parse_known_args(argv)[0].config


def _typed_values(parser: Parser, argv: Sequence[str] | None) -> dict[str, Any]:
    namespace, unknown = parser.parse_known_args(argv)
    names = [argument[2:].partition("=")[0] for argument in unknown if argument.startswith("--")]
    problems = [f"--{name:.80}: {hint(name.replace('-', '_'), parser._option_string_actions)}" for name in names]
    _refuse_all(f"{parser.prog} has unrecognized arguments:", problems)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return vars(namespace)


@dataclass(frozen=True, kw_only=True)
class Flags:
    """A command's flags. A subclass declares each with `flag`, and `parse` reads them."""

    command: ClassVar[str]
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # by the user
    derived: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # taken from `derived_defaults`
    is_script: bool = field(default=False, compare=False, repr=False)  # a step's main.py, or one of DeepSpeed-Chat's
    is_planning: bool = field(default=False, compare=False, repr=False)  # which needs no data and no reward
    _topics: ClassVar[dict[str, Topic]] = {}

    def __init_subclass__(cls) -> None:
        topics = dict(cls._topics)
        topic = None
        for name, value in vars(cls).items():
            if isinstance(value, Topic):
                topic = value
            elif isinstance(value, Field) and topic:
                topics[name] = topic
        cls._topics = topics

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if isinstance(value, list):
                object.__setattr__(self, declared.name, tuple(value))
            problem = _out_of_range(value, declared.metadata)
            if problem:
                raise UserError(f"--{declared.name} {problem}")
        for name, value in self.derived_defaults():
            if getattr(self, name) is None:
                self.assume(**{name: value})

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        """The defaults that depend on other flags, and are declared as None. Each is set before the next is made."""
        return iter(())

    def assume(self, **values: Any) -> None:
        """Sets flags that the user has left open, and that the run may still `settle` otherwise."""
        vars(self).update(values, derived=self.derived.union(values))

    def settle(self, **values: Any) -> None:
        """Sets open flags for good, once the data or the plan is known."""
        vars(self).update(values, derived=self.derived.difference(values))

    def is_open(self, name: str) -> bool:
        return name in self.derived or getattr(self, name) is None

    @classmethod
    def lists(cls, name: str) -> bool:
        """Whether --help shows that flag."""
        return True

    @classmethod
    def default_in_words(cls, name: str) -> str:
        default = cls.__dataclass_fields__[name].default
        if default is False or default in (MISSING, None, ()):
            return ""
        return " ".join(map(str, default if isinstance(default, tuple) else [default]))

    @classmethod
    def topic_of(cls, name: str) -> Topic:
        return cls._topics.get(name, Topic.OWN)

    @classmethod
    def parser(cls) -> Parser:
        declared = [option for option in fields(cls) if option.metadata]
        required = [option for option in declared if option.default is MISSING]
        usage = "%(prog)s " + "".join(f"--{option.name} TEXT " for option in required) + "[flags]"
        parser = Parser(f"dschat {cls.command}", usage, cls.__doc__, argument_default=argparse.SUPPRESS)
        groups = {topic: parser.add_argument_group(topic.value) for topic in Topic}
        groups[Topic.LAUNCHING].add_argument("--config", dest="_files", metavar="FILE", help=CONFIG_HELP)
        annotations = typing.get_type_hints(cls)
        for option in sorted(declared, key=lambda option: option not in required):
            topic = Topic.NO_EFFECT if option.metadata["no_effect"] else cls.topic_of(option.name)
            cls._add_flag(groups[topic], option, annotations)
        return parser

    @classmethod
    def _add_flag(cls, group: Any, option: Field[Any], annotations: Mapping[str, Any]) -> None:
        metadata = option.metadata
        names = [option.name, metadata["old_name"]]
        if short_name(option.name) not in annotations:
            names.append(short_name(option.name))
        spellings = [f"--{name}" for name in dict.fromkeys(names) if name]

        def shown(help: str) -> str:
            return help.replace("%", "%%") if cls.lists(option.name) else argparse.SUPPRESS

        help = f"No effect: {metadata['help']}" if metadata["no_effect"] else metadata["help"]
        default = cls.default_in_words(option.name)
        if default:
            help += f" Default: {default}."
        arguments = _argparse_options(annotations[option.name])
        if metadata["repeats"]:
            arguments |= {"nargs": "+", "action": "extend"}
        group.add_argument(*spellings, required=option.default is MISSING, help=shown(help), **arguments)
        if arguments.get("action") == "store_true":
            group.add_argument(f"--no_{option.name}", dest=option.name, action="store_false", help=argparse.SUPPRESS)
        if metadata["off_switch"]:
            help = shown(f"The same as --{option.name} 0.")
            group.add_argument(
                f"--{metadata['off_switch']}", dest=option.name, action="store_const", const=0.0, help=help
            )

    @classmethod
    def _read_settings(
        cls, settings: Iterable[tuple[str, Setting]], parser: Parser
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values that were chosen, and those that an earlier run has written down as its defaults."""
        chosen: dict[str, Any] = {}
        defaults: dict[str, Any] = {}
        problems = []
        actions = parser._option_string_actions
        for name, setting in settings:
            if name in ("config", "help") or f"--{name}" not in actions:
                problems.append(f"{setting.place}: {hint(name, actions)}")
                continue
            action = actions[f"--{name}"]
            try:
                value = _value_of(action, setting)
            except UserError as error:
                problems.append(str(error))
                continue
            problem = _out_of_range(value, cls.__dataclass_fields__[action.dest].metadata)
            if problem:
                problems.append(f"{setting.place} {problem}")
            elif value is not None:
                (defaults if setting.is_default else chosen)[action.dest] = value
        _refuse_all(f"{parser.prog} cannot take these settings:", problems)
        return chosen, defaults

    @classmethod
    def outdated(cls, earlier: Mapping[str, Any], newer: Mapping[str, Any]) -> set[str]:
        """The flags that follow one which `newer` changes."""
        changed = set()
        for name, value in newer.items():
            if not _is_same(name, earlier.get(name), value):
                changed.add(name)
        return cls.following(changed)

    @classmethod
    def following(cls, changed: set[str]) -> set[str]:
        """The flags whose defaults depend on those."""
        return {declared.name for declared in fields(cls) if changed.intersection(declared.metadata.get("follows", ()))}

    @classmethod
    def resumed_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """What a command with these flags takes over from the run that it resumes."""
        return {}

    @classmethod
    def parse(
        cls, argv: Sequence[str] | None = None, is_planning: bool = False, keywords: Mapping[str, Setting] | None = None
    ) -> Self:
        """From a command line and its --config files. `keywords` count as if they had been typed."""
        parser = cls.parser()
        required = [action for action in parser._actions if action.required]
        for action in required:  # a file or a resumed run may have it
            action.required = False
        files = _config_files(parser, argv)
        settings = [item for file in files for item in read_settings(file, cls.command).items()]
        in_files, defaults = cls._read_settings(settings, parser)
        typed = _typed_values(parser, argv)
        if typed.pop("_files", None) is not None and not files:
            parser.error("write --config in full")
        typed |= cls._read_settings((keywords or {}).items(), parser)[0]

        # A launcher's own flags are on the command line too, where its user does not see them.
        beaten = [f"--{name}" for name, value in typed.items() if in_files.get(name, value) != value]
        if beaten:
            log.say(f"The command line wins over {', '.join(files)} in: {', '.join(beaten)}.")
        outdated = cls.outdated(defaults | in_files, typed)
        values = {name: value for name, value in defaults.items() if name not in outdated} | in_files | typed
        values = cls.resumed_values(values) | values
        missing = ["/".join(action.option_strings) for action in required if action.dest not in values]
        if missing:
            parser.error(f"the following arguments are required: {', '.join(missing)}")
        given = frozenset(in_files | typed)
        return cls(**values, given=given, is_script=command_line.is_script, is_planning=is_planning)

    @classmethod
    def from_args(cls, args: object, **overrides: Any) -> Self:
        """From any object with flags as attributes, such as a script's namespace. Any that it lacks has its default."""
        values: dict[str, Any] = {"is_script": True}
        for declared in fields(cls):
            for name in (declared.metadata.get("old_name"), declared.name):
                if name and getattr(args, name, None) is not None:
                    values[declared.name] = getattr(args, name)
        return cls(**values | overrides)

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in NOT_FLAGS}

    def used_values(self) -> dict[str, Any]:
        """All that it takes to repeat a run, also under a release with other defaults."""
        used = {}
        for declared in fields(self):
            name, value = declared.name, getattr(self, declared.name)
            if declared.metadata and name not in NOT_REPEATED and value is not None and self.lists(name):
                is_idle = declared.metadata["no_effect"] or (declared.metadata.get("repeats") and not value)
                if name in self.given or not is_idle:
                    used[name] = value
        return used

    def fixed_values(self) -> dict[str, Any]:
        return {f"--{f.name}": getattr(self, f.name) for f in fields(self) if f.metadata.get("fixed")}

    def notes_on_idle_flags(self) -> list[str]:
        idle = [f for f in fields(self) if f.metadata.get("no_effect") and f.name in self.given]
        return [f"--{declared.name} has no effect: {declared.metadata['help']}" for declared in idle]
