"""Whether a run is the one that an earlier checkpoint or finished model came from, and what has changed since."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.digests import file_digest
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import RunConfig
from dschat.utils.job import ranks
from dschat.utils.migrations import explains_other_digest, stored_flags
from dschat.utils.user_code import file_and_name

RANKS = "the number of ranks"
SHARDING_FLAGS = ("zero_stage", "--offload", "--grad_accum_dtype")  # by their endings
CODE_FLAGS = ("_function", "tools", "environment")
UNREMARKABLE_FLAGS = {"resume", "output_dir", "status_file", "local_rank", "max_runtime", "data_output_path"}


def _code_digest(values: str | list[str]) -> str:
    files = [Path(file_and_name(value)[0]) for value in np.atleast_1d(values)]
    return " ".join(file_digest(file) for file in files if file.is_file())


class Identity:
    """What makes a run the same run. Each fact is compared with the earlier run's as it is added.

    `earlier` is the manifest in `file`, and is empty for a fresh run.
    """

    def __init__(self, config: RunConfig, flags: dict[str, Any], file: Path | None, earlier: dict[str, Any]) -> None:
        self.config = config
        self.file = file
        self.earlier = earlier
        self.flags: dict[str, Any] = json.loads(json.dumps(flags))
        self.facts: dict[str, Any] = {}
        self.code = {
            name: _code_digest(value) for name, value in self.flags.items() if name.endswith(CODE_FLAGS) and value
        }
        self.is_resharded = False

    def add_flags(self, models: str, dtype: str) -> None:
        self.add("command", self.config.command)
        self.add("the set of models", models)
        self.add("--dtype", dtype)
        can_reshard = self.earlier.get("is_portable", False)
        may_change = [*SHARDING_FLAGS]
        for names in self.config.batch_flags:
            may_change += [RANKS, *(f"--{name}" for name in names)]
        if can_reshard:
            self._compare_batches()
        for name, value in {RANKS: ranks.count(), **self.config.fixed_values()}.items():
            before = self._before(name, value)
            if before == value or not name.endswith(tuple(may_change)):
                self.add(name, value)
            elif can_reshard:
                self.facts[name] = value
                self.is_resharded = True
            else:
                self._refuse(
                    f"{name} was {before} in that run and is {value} now, and only a checkpoint of format version 2 "
                    "can be sharded anew"
                )

    def _compare_batches(self) -> None:
        for names in self.config.batch_flags:
            before = self.earlier["identity"][RANKS] * math.prod(self.earlier["flags"][name] for name in names)
            other_factors = ranks.count() * math.prod(self.flags[name] for name in names[1:])
            now = other_factors * self.flags[names[0]]
            if before == now:
                continue
            product = " times ".join([RANKS, *(f"--{name}" for name in names)])
            way = f"Make it {before}" if before % other_factors else f"Pass --{names[0]} {before // other_factors}"
            self._refuse(f"the global batch, {product}, was {before} in that run and is {now} now", way)

    def _before(self, name: str, otherwise: Any) -> Any:
        return self.earlier.get("identity", {}).get(name, otherwise)

    def _refuse(self, reason: str, way: str = "Put it back") -> None:
        assert self.file
        raise UserError(
            f"Cannot resume from {self.file.parent}: {reason}. {way}, or start afresh in another --output_dir."
        )

    def add(self, name: str, value: Any, is_digest: bool = False) -> None:
        self.facts[name] = value
        before = self._before(name, value)
        if before != value:
            change = "is not what that run used" if is_digest else f"was {before} in that run and is {value} now"
            self._refuse(f"{name} {change}")

    def add_data(self, name: str, digest: str, is_composed: bool) -> None:
        differs = self._before(name, digest) != digest
        if (
            differs
            and self.file
            and explains_other_digest(self.earlier, self.file.stat().st_mtime, self.flags, is_composed)
        ):
            log.warn(f"The checkpoint's release read such rows differently, so {name} cannot be compared with it.")
            self.earlier["identity"][name] = digest
        self.add(name, digest, is_digest=True)

    def changes(self) -> str:
        """Lists the changes that do not keep a run from resuming."""
        stored = stored_flags(self.earlier)
        unsaid = {name for name in self.config.derived if stored.get(name) is None}  # by an earlier release
        names = self.earlier["flags"].keys() & (stored.keys() - UNREMARKABLE_FLAGS - unsaid)
        before = {f"--{name}": value for name, value in stored.items() if name in names}
        before[RANKS] = self._before(RANKS, ranks.count())
        now = {f"--{name}": value for name, value in self.flags.items()} | {RANKS: ranks.count()}
        changed = [
            f"{name} from {value} to {now[name]}" for name, value in before.items() if now.get(name, value) != value
        ]
        code = self.earlier.get("code", {})
        changed += [f"the code in --{name}" for name, digest in self.code.items() if code.get(name, digest) != digest]
        return "; ".join(changed)
