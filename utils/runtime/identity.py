"""Whether a run is the one that an earlier checkpoint or finished model came from, and what has changed since."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.digests import file_digest
from dschat.utils.errors import UserError
from dschat.utils.flags.settings_file import from_anywhere
from dschat.utils.flags.shared import RunConfig
from dschat.utils.job import ranks
from dschat.utils.migrations import FACTS_BEFORE_THEIR_FLAGS, explains_other_digest, stored_flags
from dschat.utils.user_code import file_of, imported_files

RANKS = "the number of ranks"
TOOLS = "the tools"
MODELS = "the set of models"
TRAINING_BATCH = "per_device_training_batch_size"
SHARDING_FLAGS = ("zero_stage", "--offload", "--grad_accum_dtype")  # by their endings
CODE_FLAGS = ("_function", "tools", "environment", "agent")
UNREMARKABLE_FLAGS = {"resume", "output_dir", "status_file", "local_rank", "max_runtime", "data_output_path"}


def code_digests(flags: Mapping[str, Any]) -> dict[str, str]:
    """For each flag that names the user's code, a digest of its files, and one of the files that those import."""
    digests = {}
    for name, values in flags.items():
        if name.endswith(CODE_FLAGS) and values:
            files = [file for file in map(file_of, np.atleast_1d(values)) if file]
            digests[name] = " ".join(map(file_digest, files))
            imported = [helper for file in files for helper in imported_files(file)]
            digests[f"{name}'s imports"] = " ".join(map(file_digest, imported))
    return digests


def _in_full(name: str, value: Any) -> Any:
    """A flag's value with whole paths, as a settings file has it."""
    if isinstance(value, list):
        return [_in_full(name, part) for part in value]
    return from_anywhere(name.removeprefix("--"), value) if isinstance(value, str) else value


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
        self.code = code_digests(self.flags)
        self.is_resharded = False
        self.may_differ: set[str] = set()  # the facts in which this run need not agree with the earlier one

    def add_flags(self, models: list[str], dtype: str) -> None:
        self.add("command", self.config.command)
        if self._is_only_the_reference_new(models):
            self.may_differ.add(MODELS)
        self.add(MODELS, ", ".join(models))
        self._allow_other_groups()
        self.add("--dtype", dtype)
        can_reshard = self.earlier.get("is_portable", False)
        may_change = [*SHARDING_FLAGS]
        for names in self.config.batch_flags:
            may_change += [RANKS, *(f"--{name}" for name in names)]
        if can_reshard:
            self._compare_batches()
        for name, value in {RANKS: ranks.count(), **self.config.fixed_values()}.items():
            before = self._before(name, value)
            if before == value or name in self.may_differ or not name.endswith(tuple(may_change)):
                self.add(name, value)
            elif can_reshard:
                self.facts[name] = value
                self.is_resharded = True
            else:
                self._refuse(
                    f"{name} was {before} in that run and is {value} now, and only a checkpoint of format version 2 "
                    "or later can be sharded anew"
                )

    def add_tools(self, digest: str, tokens: int) -> None:
        """Their descriptions may change. A checkpoint that has no digest of those has one of their code."""
        code = self.earlier.get("code", {})
        has_new_code = any(code.get(name) != self.code.get(name) for name in ("tools", "environment"))
        digest_before, _ = self._before(TOOLS, [None if has_new_code else digest, 0])
        if self.earlier and digest_before != digest:
            self.may_differ |= {TOOLS, "--max_prompt_seq_len"}
        self.facts[TOOLS] = [digest, tokens]

    @property
    def has_other_sizes(self) -> bool:
        """Whether the chunks that the earlier run's plan chose may no longer suit."""
        before = {"round_tokens": 0} | self.earlier["flags"]
        names = self.flags.keys() & before.keys() & {"max_answer_seq_len", "round_tokens"}
        has_other_answers = any(before[name] != self.flags[name] for name in names)
        return self.is_resharded or bool(self.may_differ) or has_other_answers

    def _is_only_the_reference_new(self, models: list[str]) -> bool:
        """Or is only that gone. It has no state, and comes with a --kl_ctl above 0."""
        before = self._before(MODELS, "").split(", ")
        return set(before).symmetric_difference(models) == {"reference"}

    def _allow_other_groups(self) -> None:
        """--samples_per_prompt may change, if a training batch keeps its number of prompts."""
        before = self._before("--samples_per_prompt", None)
        if before in (None, self.flags.get("samples_per_prompt")):
            return
        sequences = self._before(RANKS, 1) * self._before(f"--{TRAINING_BATCH}", 1) * self.flags["samples_per_prompt"]
        wanted, remainder = divmod(sequences, before * ranks.count())
        if remainder:
            self._refuse(f"--samples_per_prompt was {before} in that run, and its training batches cannot be scaled")
        if wanted != self.flags[TRAINING_BATCH]:
            way = f"Pass --{TRAINING_BATCH} {wanted}"
            self._refuse("with another --samples_per_prompt, a training batch must keep its number of prompts", way)
        self.may_differ |= {"--samples_per_prompt", f"--{TRAINING_BATCH}"}

    def _compare_batches(self) -> None:
        for names in self.config.batch_flags:
            if f"--{names[0]}" in self.may_differ:
                continue
            before = self.earlier["identity"][RANKS] * math.prod(self.earlier["flags"][name] for name in names)
            other_factors = ranks.count() * math.prod(self.flags[name] for name in names[1:])
            now = other_factors * self.flags[names[0]]
            if before == now:
                continue
            product = " times ".join([RANKS, *(f"--{name}" for name in names)])
            way = f"Make it {before}" if before % other_factors else f"Pass --{names[0]} {before // other_factors}"
            self._refuse(f"the global batch, {product}, was {before} in that run and is {now} now", way)

    def _before(self, name: str, otherwise: Any) -> Any:
        return (FACTS_BEFORE_THEIR_FLAGS | self.earlier["identity"]).get(name, otherwise) if self.earlier else otherwise

    def _refuse(self, reason: str, way: str = "Put it back") -> None:
        assert self.file
        raise UserError(
            f"Cannot resume from {self.file.parent}: {reason}. {way}, or start afresh in another --output_dir."
        )

    def add(self, name: str, value: Any, is_digest: bool = False) -> None:
        self.facts[name] = value
        before = self._before(name, value)
        if before != value and name not in self.may_differ:
            change = "is not what that run used" if is_digest else f"was {before} in that run and is {value} now"
            self._refuse(f"{name} {change}")

    def add_data(self, name: str, digest: str, is_composed: bool, origin: str = "") -> None:
        """New descriptions of the tools change the prompts' texts, so then the rows' `origin` is compared."""
        if origin and TOOLS in self.facts:
            has_new_tools = TOOLS in self.may_differ
            if has_new_tools:
                self.may_differ.add(name)
                self.add(f"{name}, apart from its tools,", origin, is_digest=True)
            self.facts[f"{name}, apart from its tools,"] = origin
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
            f"{name} from {value} to {now[name]}"
            for name, value in before.items()
            if _in_full(name, now.get(name, value)) != _in_full(name, value)
        ]
        code = self.earlier.get("code", {})
        changed += [f"the code in --{name}" for name, digest in self.code.items() if code.get(name, digest) != digest]
        return "; ".join(changed)
