"""Whether a run is the one that an earlier checkpoint or finished model came from, and what has changed since."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.config import RunConfig
from dschat.utils.digests import file_digest
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.user_code import file_and_name

RANKS = "the number of ranks"
SHARDING_FLAGS = ("zero_stage", "--offload", "--grad_accum_dtype")  # by their endings
CODE_FLAGS = ("_function", "tools", "environment")
UNREMARKABLE_FLAGS = {"resume", "output_dir", "status_file", "local_rank", "max_runtime"}
# Those of release 0.1 that decide a run's rows.
DATA_FLAGS = [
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
]


def _code_digest(value: str | list[str]) -> str:
    files = [Path(file_and_name(one)[0]) for one in np.atleast_1d(value)]
    return " ".join(file_digest(file) for file in files if file.is_file())


class Identity:
    def __init__(self, config: RunConfig, flags: dict[str, Any], file: Path | None, earlier: dict[str, Any]) -> None:
        """`earlier` is the manifest in `file`, and is empty for a fresh run."""
        self.config, self.file, self.earlier = config, file, earlier
        self.flags: dict[str, Any] = json.loads(json.dumps(flags))
        self.known: dict[str, Any] = {}
        self.code = {
            name: _code_digest(value) for name, value in self.flags.items() if name.endswith(CODE_FLAGS) and value
        }
        self.has_moved = False

    def know_flags(self, models: str) -> None:
        self.know("command", self.config.command)
        self.know("the set of models", models)
        self.know("--dtype", str(ranks.resolve_dtype(self.config.dtype)))
        can_move = self.earlier.get("is_portable", False)
        batch_flags = [f"--{name}" for names in self.config.batch_flags for name in names]
        movable = (*SHARDING_FLAGS, *batch_flags, *([RANKS] if batch_flags else []))
        if can_move:
            self._compare_batches()
        for name, value in {RANKS: ranks.count(), **self.config.fixed_values()}.items():
            if name.endswith(movable) and self._before(name, value) != value:
                if not can_move:
                    self._refuse(
                        f"{name} was {self._before(name, value)} in that run and is {value} now, and only a checkpoint "
                        "of format version 2, with no parts of a recipe's own, can be sharded anew"
                    )
                self.known[name], self.has_moved = value, True
            else:
                self.know(name, value)

    def _compare_batches(self) -> None:
        for names in self.config.batch_flags:
            before = self.earlier["identity"][RANKS] * math.prod(self.earlier["flags"][name] for name in names)
            rest = ranks.count() * math.prod(self.flags[name] for name in names[1:])
            if before != (now := rest * self.flags[names[0]]):
                product = " times ".join([RANKS, *(f"--{name}" for name in names)])
                way = f"Pass --{names[0]} {before // rest}" if before % rest == 0 else f"Make it {before}"
                self._refuse(f"the global batch, {product}, was {before} in that run and is {now} now", way)

    def _before(self, name: str, otherwise: Any) -> Any:
        return self.earlier.get("identity", {}).get(name, otherwise)

    def _refuse(self, reason: str, way: str = "Put it back") -> None:
        assert self.file
        raise UserError(
            f"Cannot resume from {self.file.parent}: {reason}. {way}, or start afresh in another --output_dir."
        )

    def know(self, name: str, value: Any, by_content: bool = False) -> None:
        self.known[name] = value
        if (before := self._before(name, value)) != value:
            change = "is not what that run used" if by_content else f"was {before} in that run and is {value} now"
            self._refuse(f"{name} {change}")

    def know_data(self, name: str, digest: str, is_composed: bool) -> None:
        """Release 0.1 read composed rows and some files differently, so its digest of them cannot be matched."""
        is_old = "has_chats" not in self.earlier
        if is_old and self._before(name, digest) != digest and (is_composed or self._data_is_untouched()):
            log.warn(f"The checkpoint's release read such rows differently, so {name} cannot be compared with it.")
            self.earlier["identity"][name] = digest
        self.know(name, digest, by_content=True)

    def _data_is_untouched(self) -> bool:
        """Whether the same flags name the data, and none of its files has been written since the checkpoint."""
        assert self.file
        before, now = self.earlier["flags"], self.flags
        names = [name for name in DATA_FLAGS if name in before]
        paths = [path for name in names if name.endswith(("_path", "_name")) for path in np.atleast_1d(now[name] or [])]
        files = [file for path in paths for file in (Path(path.partition(":")[0]), *Path(path).rglob("*"))]
        is_newer = any(file.is_file() and file.stat().st_mtime > self.file.stat().st_mtime for file in files)
        return not is_newer and all(before[name] == now.get(name) for name in names)

    def changes(self) -> str:
        """Those that do not keep a run from resuming."""
        before = {f"--{name}": value for name, value in self.earlier["flags"].items() if name not in UNREMARKABLE_FLAGS}
        now = {f"--{name}": value for name, value in self.flags.items()} | {RANKS: ranks.count()}
        before[RANKS] = self._before(RANKS, ranks.count())
        changed = [
            f"{name} from {value} to {now[name]}" for name, value in before.items() if now.get(name, value) != value
        ]
        code = self.earlier.get("code", {})
        changed += [f"the code in --{name}" for name, digest in self.code.items() if code.get(name, digest) != digest]
        return "; ".join(changed)
