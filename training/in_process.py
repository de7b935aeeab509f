"""`dschat.train`: a command, run in the caller's own process."""

import json
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from dschat.entry import configure_allocators
from dschat.recipes import RECIPES
from dschat.utils import log
from dschat.utils.data.in_memory import write_rows
from dschat.utils.engine import zero
from dschat.utils.errors import Stopped, UserError
from dschat.utils.flags.resumed import ANSWERING_COMMANDS
from dschat.utils.flags.rl import RLConfig
from dschat.utils.flags.settings_file import Setting
from dschat.utils.flags.shared import RunConfig, default_cache_folder
from dschat.utils.job import ranks, watchdog
from dschat.utils.user_code import naming_objects

# The flags that take callables, each with the flag for the workers that could not import those.
WORKERS_FLAGS = {
    "reward_function": "reward_workers",
    "tools": "tool_workers",
    "environment": None,
    "agent": "tool_workers",
}
ROW_FLAGS = ("data_path", "eval_data_path", "sft_only_data_path", "unsupervised_dataset_name")


@dataclass(frozen=True)
class TrainResult:
    """What a finished run has left."""

    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl; for `eval` and `sample`, their figures alone
    model_dir: str  # the trained model, or step 3's actor; for `eval` and `sample`, the model that answered
    output_dir: str


def train(command: str, flags: Mapping[str, Any]) -> TrainResult:
    if command not in RECIPES:
        raise UserError(f"dschat.train takes one of {', '.join(RECIPES)}, not {command!r:.60}.")
    configure_allocators()
    recipe = RECIPES[command]
    flags = {name: value for name, value in flags.items() if value is not None}
    argv = [f"--config={os.fspath(flags.pop('config'))}"] if "config" in flags else []
    with chdir(os.getcwd()), naming_objects() as value_for, log.for_people(), watchdog.raising():
        flags = _with_rows_as_files(_with_callables_as_names(flags, value_for))
        config = recipe.flags.parse(argv, keywords={name: _setting(name, value) for name, value in flags.items()})
        try:
            recipe.run(config)
        except Stopped as stop:
            if stop.exit_status == 128 + signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from None
            raise
    zero.free_models()
    return _result(config)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _with_callables_as_names(flags: dict[str, Any], value_for: Callable[[Any], str]) -> dict[str, Any]:
    flags = dict(flags)
    for name, workers_flag in WORKERS_FLAGS.items():
        parts = _as_list(flags.get(name, []))
        if not any(callable(part) for part in parts):
            continue
        flags[name] = [value_for(part) if callable(part) else part for part in parts]
        if workers_flag and flags.setdefault(workers_flag, 0):
            raise UserError(
                f"{workers_flag} needs {name} as 'file.py:name', which a worker can import. A callable runs in a "
                "thread of this process."
            )
    return flags


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _with_rows_as_files(flags: dict[str, Any]) -> dict[str, Any]:
    flags = dict(flags)
    cache = os.path.expanduser(flags.get("data_output_path") or default_cache_folder())
    for name in flags.keys() & ROW_FLAGS:
        parts = _as_list(flags[name])
        if not parts:
            raise UserError(f"{name} is empty.")
        if isinstance(flags[name], list | tuple) and isinstance(parts[0], Mapping):  # rows, and not several sources
            parts = [parts]
        flags[name] = [part if _is_path(part) else write_rows(_rows_of(part, name), cache, name) for part in parts]
    return flags


def _rows_of(data: Any, name: str) -> Iterable[Any]:
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise UserError(f"{name} has the splits {', '.join(data)}. Pass one, and any other as eval_data_path.")
    if isinstance(data, Mapping) or hasattr(data, "iloc") or not isinstance(data, Iterable):
        raise UserError(
            f"{name} takes paths, a list of dicts or a Dataset, not a {type(data).__name__}. "
            "Dataset.from_dict and Dataset.from_pandas make one from columns."
        )
    return data.with_format(None) if isinstance(data, datasets.Dataset) else data


def _setting(name: str, value: Any) -> Setting:
    """As the value would have been typed on a command line."""
    place = f"the keyword {name:.80}"
    if isinstance(value, Mapping):
        return Setting([json.dumps(value)], place)
    if name == "data_split" and not isinstance(value, str):
        return Setting([",".join(str(share) for share in _as_list(value))], place)
    texts = []
    for part in _as_list(value):
        if not isinstance(part, str | os.PathLike | int | float) and not hasattr(part, "item"):
            raise UserError(f"dschat.train takes text, a path or a number for {name:.80}, not a {type(part).__name__}.")
        texts.append(str(part))
    return Setting(texts, place)


def _result(config: RunConfig) -> TrainResult:
    ranks.barrier()  # the first rank writes the files
    folder = Path(config.output_dir or "").resolve()
    if isinstance(config, RLConfig) and config.command in ANSWERING_COMMANDS:
        figures = json.loads((folder / "eval.json").read_bytes())
        return TrainResult([figures], config.actor_model_name_or_path, str(folder))
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    model_dir = folder / "actor" if isinstance(config, RLConfig) else folder
    return TrainResult(metrics, str(model_dir), str(folder))
