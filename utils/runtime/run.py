"""What every training run does around its updates: fit, resume, record, save and stop."""

import json
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from tqdm import tqdm

from dschat.utils import log
from dschat.utils.config import RunConfig
from dschat.utils.engine import zero
from dschat.utils.engine.ema import WeightAverage
from dschat.utils.engine.trained import Outcome, Trained
from dschat.utils.engine.zero import save_on_all_ranks
from dschat.utils.errors import RunError, UserError
from dschat.utils.job import ending, ranks, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.job.stopping import StopRequest
from dschat.utils.memory import machine
from dschat.utils.memory.sizing import size_run
from dschat.utils.memory.workload import Describe, Workload
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.packages import require
from dschat.utils.packing import Chunks
from dschat.utils.runtime import checkpoints, output_folder
from dschat.utils.runtime.records import Records

MAX_SKIPS_IN_A_ROW = 5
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


class Progress(Protocol):
    """A recipe's own state, such as its place in the data. It must be the same on every rank."""

    def state(self) -> dict[str, Any]: ...
    def load_state(self, state: dict[str, Any]) -> None: ...


class Run:
    def __init__(self, config: RunConfig, stop: StopRequest, until_the_end: ExitStack) -> None:
        self.config, self._stop, self._until_the_end = config, stop, until_the_end
        self.folder = Path(config.output_dir) if config.output_dir else None
        self.records = Records(config)
        self.checkpoint: checkpoints.Checkpoint | None = None
        self.step = self.skipped = self._skips_in_a_row = 0
        self._identity: dict[str, Any] = {}

    def admit(self, workload: Workload, describe: Describe) -> Chunks:
        """Refuses a run that cannot fit or resume, before any weight loads, and sizes the chunks of one that can."""
        self.workload = workload
        sources = {spec.source.flag: spec.source for spec in workload.models.values()}
        if self.folder:
            output_folder.refuse_input_folders(self.folder, workload.outputs.values(), sources.values())
            if ranks.rank() == 0:
                self._until_the_end.enter_context(output_folder.claimed(self.folder, self.config.resume))
            ranks.barrier()
            self.checkpoint = checkpoints.newest_whole(self.folder) if self.config.resume else None
        self._know("command", self.config.command)
        self._know("the set of models", ", ".join(workload.models))
        self._know("the number of ranks", ranks.count())
        self._know("--dtype", str(ranks.resolve_dtype(self.config.dtype)))
        for name, value in self.config.fixed_values().items():
            self._know(name, value)
        earlier = Chunks(**self.checkpoint.manifest["chunks"]) if self.checkpoint else None
        self.plan = size_run(self.config, workload, describe, earlier)
        self.records.summary["plan"] = self.plan.as_json()
        is_needed = self.folder and ranks.rank() == 0
        self._digests = in_background(lambda: {flag: source.digest for flag, source in sources.items() if is_needed})
        if self.checkpoint:
            for flag, digest in self._digests.result().items():
                self._know(f"the model in {flag}", digest, by_content=True)
        return self.plan.chunks

    def know_data(self, name: str, digest: str, is_composed: bool = False) -> None:
        """Release 0.1 read composed rows and some files differently, so its digest of them cannot be matched."""
        manifest: dict[str, Any] = self.checkpoint.manifest if self.checkpoint else {"has_chats": None}
        is_old = "has_chats" not in manifest
        if is_old and manifest["identity"].get(name, digest) != digest and (is_composed or self._data_is_untouched()):
            log.warn(f"The checkpoint's release read such rows differently, so {name} cannot be compared with it.")
            manifest["identity"][name] = digest
        self._know(name, digest, by_content=True)

    def _data_is_untouched(self) -> bool:
        """Whether the same flags name the data, and none of its files has been written since the checkpoint."""
        assert self.checkpoint
        before, now = self.checkpoint.manifest["flags"], json.loads(json.dumps(self.config.values()))
        names = [name for name in DATA_FLAGS if name in before]
        paths = [path for name in names if name.endswith(("_path", "_name")) for path in np.atleast_1d(now[name] or [])]
        files = [file for path in paths for file in (Path(path.partition(":")[0]), *Path(path).rglob("*"))]
        saved = (self.checkpoint.folder / checkpoints.MANIFEST).stat().st_mtime
        is_newer = any(file.is_file() and file.stat().st_mtime > saved for file in files)
        return not is_newer and all(before[name] == now.get(name) for name in names)

    def _know(self, name: str, value: Any, by_content: bool = False) -> None:
        self._identity[name] = value
        if self.checkpoint and (before := self.checkpoint.manifest["identity"].get(name, value)) != value:
            change = "is not what that run used" if by_content else f"was {before} in that run and is {value} now"
            raise UserError(
                f"Cannot resume from {self.checkpoint.folder}: {name} {change}. "
                "Put it back, or start afresh in another --output_dir."
            )

    def updates(
        self, total: int, parts: Mapping[str, checkpoints.Resumable], progress: Mapping[str, Progress]
    ) -> Iterator[int]:
        """Yields the numbers of the updates still to do, from 1. The caller ends each with `record`."""
        self._resume(parts, progress)
        self.records.summary["updates"] = total
        self.records.write_summary()
        first = self.step + 1
        self._until_the_end.enter_context(self._stop.listening())  # a signal must not cut the final save short
        with tqdm(total=total, initial=self.step, unit="update", disable=ranks.rank() > 0 or None) as bar:
            while self.step < total:
                self.step += 1
                self._seed()
                self._started = time.perf_counter()
                yield self.step
                bar.update()
                if self.step <= first + 1:  # the second update is the first to begin with Adam's moments
                    self._compare_with_plan(aloud=self.step == first)
                stop, every = self._stop.agreed() if self.step < total else None, self.config.save_steps
                if self.folder and (stop or (every and (self.step % every == 0 or self.step == total))):
                    self._save_checkpoint(self.folder, parts, progress)
                if stop:
                    advice = "Pass --resume to go on." if self.folder else "With no --output_dir, nothing was saved."
                    log.say(message := f"Stopped by {stop[0]} after update {self.step} of {total}. {advice}")
                    ending.report("stopped", message)
                    raise SystemExit(stop[1])
        if self.skipped == self.step:
            raise RunError(f"All {self.step} updates were skipped as non-finite, so no model is saved.")

    def _seed(self) -> None:
        """Each update's random state follows from its number, so a resumed run has the same."""
        seed = int(np.random.SeedSequence([self.config.seed, self.step, ranks.rank()]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def _resume(self, parts: Mapping[str, checkpoints.Resumable], progress: Mapping[str, Progress]) -> None:
        if not self.checkpoint:
            if self.config.resume:
                log.say(f"--resume found no checkpoint in {self.folder}; starting afresh.")
            return self.records.open({})
        watchdog.enter("resuming")
        for name, state in self.checkpoint.restore(parts).items():
            progress[name].load_state(state)
        manifest = self.checkpoint.manifest
        self.step, self.skipped = manifest["step"], manifest["skipped_updates"]
        log.warnings[:0] = [warning for warning in manifest["warnings"] if warning not in log.warnings]
        self.records.open(manifest["record_sizes"])
        log.say(f"Resumed from {self.checkpoint.folder}, after update {self.step}.")

    def record(self, outcome: Outcome, metrics: Mapping[str, Any]) -> None:
        if outcome != "applied":
            self.skipped += 1
            why = (
                "fp16 overflowed, and the loss scale goes down"
                if outcome == "overflow"
                else "a loss, reward or gradient is non-finite"
            )
            log.say(f"Update {self.step} was skipped on all ranks ({self.skipped} so far): {why}.")
        self._skips_in_a_row = self._skips_in_a_row + 1 if outcome == "non-finite" else 0
        common = {"update_s": time.perf_counter() - self._started, "skipped_updates": self.skipped}
        self.records.add_metrics({"step": self.step, **metrics, **common, **machine.usage()})
        shown = [name for name in self.config.headline if metrics.get(name) is not None]
        figures = "".join(f"{name} {metrics[name]:<8.4g} " for name in shown)
        total = self.records.summary["updates"]
        log.say_to_people(f"Update {self.step:>{len(str(total))}}/{total}  {figures}{common['update_s']:.1f} s")
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"{MAX_SKIPS_IN_A_ROW} updates in a row had a non-finite loss, reward or gradient, so the run stops "
                "and saves no model. Check the rewards, lower the learning rates, or use --dtype bf16 in place of fp16."
            )

    def _compare_with_plan(self, aloud: bool) -> None:
        where, planned, measured = self.plan.against_measured()
        self.records.summary["memory"] = {"where": where, "planned_gib": planned, "measured_gib": measured}
        if aloud:
            log.say(f"Peak {where}: planned {planned:.2f} GiB, measured {measured:.2f} GiB.")

    def _save_checkpoint(
        self, folder: Path, parts: Mapping[str, checkpoints.Resumable], progress: Mapping[str, Progress]
    ) -> None:
        models = {f"the model in {flag}": digest for flag, digest in self._digests.result().items()}
        sources = {spec.source.flag.lstrip("-"): spec.source.name for spec in self.workload.models.values()}
        manifest = {
            "step": self.step,
            "skipped_updates": self.skipped,
            "identity": self._identity | models,
            "flags": self.config.values() | sources,
            "has_chats": self.workload.main.record.get("has_chats"),
            "chunks": asdict(self.plan.chunks),
            "record_sizes": self.records.sizes(),
            "warnings": log.warnings,
        }
        states = {name: part.state() for name, part in progress.items()}
        saved = checkpoints.save_checkpoint(folder, manifest, parts, states, self.config.save_total_limit)
        log.say(f"Saved the checkpoint {saved}.")

    def save_model(self, role: str, model: Trained | WeightAverage, tokenizer: Tokenizer) -> None:
        if self.folder:
            folder = self.folder / self.workload.outputs[role]
            averaged = model.parts if isinstance(model, WeightAverage) else {}
            save_on_all_ranks(model.module, averaged, tokenizer, folder, self.config.save_format)
            log.say(f"Saved the {role} in {folder}.")


@contextmanager
def started(config: RunConfig) -> Iterator[Run]:
    stop = StopRequest(config.max_runtime)
    log.start_afresh()
    if config.enable_wandb:
        require(["wandb"], "--enable_wandb")
    zero.join_job(config.stall_timeout)
    with watchdog.watching(config.stall_timeout), ExitStack() as stack:
        if not config.output_dir:
            log.warn("There is no --output_dir, so no model, metrics or checkpoints will be saved.")
        for note in config.notes_on_idle_flags():
            log.say(note)
        run = Run(config, stop, stack)
        stack.callback(run.records.close)
        yield run
        run.records.write_summary()
        ranks.barrier()
