"""What every training run does around its updates: fit, resume, record, save and stop."""

import math
import random
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from tqdm import tqdm

from dschat.utils import log
from dschat.utils.config import RunConfig
from dschat.utils.engine import zero
from dschat.utils.engine.ema import WeightAverage
from dschat.utils.engine.trained import Trained
from dschat.utils.engine.zero import save_on_all_ranks
from dschat.utils.errors import Diverged, RunError
from dschat.utils.job import ending, ranks, rescue, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.job.stopping import StopRequest
from dschat.utils.memory import machine
from dschat.utils.memory.sizing import size_run
from dschat.utils.memory.workload import Describe, Workload
from dschat.utils.model.experts import has_experts
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.packages import require
from dschat.utils.packing import Chunks
from dschat.utils.runtime import checkpoints, output_folder
from dschat.utils.runtime.identity import Identity
from dschat.utils.runtime.records import Records
from dschat.utils.runtime.saver import Saver
from dschat.utils.runtime.soundness import Soundness, Verdict


class AlreadyFinished(Exception):
    """Leaves the body of `started` at once, as a success."""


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
        self.step = 0
        self.metrics: dict[str, Any] = {}  # of the last update, with its evaluation
        self.best: dict[str, Any] | None = None
        self._soundness = Soundness()
        self._identity = Identity(config, config.values(), None, {})
        self._finished: dict[str, Any] = {}
        self._saver: Saver | None = None
        self._evaluate: Callable[[], Mapping[str, Any]] | None = None
        self._progress: Mapping[str, Progress] = {}
        self._stage = "setting up"

    @property
    def skipped(self) -> int:
        return self._soundness.skipped

    def admit(self, workload: Workload, describe: Describe) -> Chunks:
        """Refuses a run that cannot fit or resume, before any weight loads, and sizes the chunks of one that can."""
        self.workload = workload
        sources = {spec.source.flag: spec.source for spec in workload.models.values()}
        file, earlier = None, {}
        if self.folder:
            output_folder.refuse_input_folders(self.folder, workload.outputs.values(), sources.values())
            if ranks.rank() == 0:
                self._until_the_end.enter_context(output_folder.claimed(self.folder, self.config.resume))
            ranks.barrier()
        if self.folder and self.config.resume:
            self._finished = output_folder.finished_run(self.folder)
            self.checkpoint = checkpoints.newest_whole(self.folder, together=True)
            if self.checkpoint:
                file, earlier = self.checkpoint.folder / checkpoints.MANIFEST, self.checkpoint.manifest
            elif self._finished:
                file, earlier = self.folder / output_folder.FINISHED, self._finished
        self._train_what_it_trained(earlier)
        flags = self.config.values() | {flag.lstrip("-"): source.name for flag, source in sources.items()}
        self._identity = Identity(self.config, flags, file, earlier)
        self._identity.know_flags(", ".join(workload.models))
        chunks = Chunks(**earlier["chunks"]) if self.checkpoint and not self._identity.has_moved else None
        self.plan = size_run(self.config, workload, describe, chunks)
        self.records.summary["plan"] = self.plan.as_json()
        is_needed = self.folder and ranks.rank() == 0
        self._digests = in_background(
            lambda: {f"the model in {flag}": source.digest for flag, source in sources.items() if is_needed}
        )
        for name, digest in self._digests.result().items() if earlier else ():
            self._identity.know(name, digest, by_content=True)
        return self.plan.chunks

    def _train_what_it_trained(self, earlier: Mapping[str, Any]) -> None:
        models = self.workload.models
        if not earlier or not any(has_experts(spec.source.config) for spec in models.values()):
            return
        trains = checkpoints.stored_flags(earlier)["train_experts"]
        object.__setattr__(self.config, "train_experts", trains)  # recipes make their specs from it again
        for role, spec in models.items():
            models[role] = replace(spec, tuning=spec.tuning and replace(spec.tuning, trains_experts=trains))

    def know_data(self, name: str, digest: str, is_composed: bool = False) -> None:
        self._identity.know_data(name, digest, is_composed)

    def expect(self, total: int) -> None:
        """Takes the number of updates. Call it before the weights load, so that a finished run is skipped at once."""
        if "updates" in self.records.summary:
            return
        self.records.summary["updates"] = total
        if self._finished.get("step", 0) >= total:
            self._identity.earlier = self._finished
            if changes := self._identity.changes():
                log.warn(f"Nothing is trained, so these changes have no effect: {changes}.")
            log.say(f"The run in {self.folder} has finished, so it is skipped. Leave out --resume to train it again.")
            raise AlreadyFinished
        if self.folder and output_folder.holds_a_model(self.folder, self.workload.outputs.values()):
            log.warn(f"{self.folder} holds a finished model. This run will replace it, once its own is whole.")

    def updates(
        self, total: int, parts: Mapping[str, checkpoints.Resumable], progress: Mapping[str, Progress],
        evaluate: Callable[[], Mapping[str, Any]] | None = None,
    ) -> Iterator[int]:  # fmt: skip
        """Yields the numbers of the updates still to do, from 1. The caller ends each with `record`.

        `evaluate` gives more metrics, every --eval_steps updates and after the last.
        """
        self.expect(total)
        self.records.summary["updates"], self._progress, self._evaluate = total, progress, evaluate
        self._resume(parts)
        self.records.write_summary()
        first = self.step + 1
        self._until_the_end.enter_context(self._stop.listening())  # a signal must not cut the final save short
        if self.folder:
            keep = self.config.save_total_limit if self.config.save_steps or not self.config.keep_best else 1
            self._saver = Saver(self.folder, parts, keep, self._description, self.step)
            self._mark()
            self._until_the_end.enter_context(rescue.offered(self._saver.rescue))
        self._stage = "updating"
        if self.checkpoint and (unrecorded := self.checkpoint.manifest.get("unrecorded")):
            self._seed()
            self._started = time.perf_counter()
            self._complete(**unrecorded)
            self._after_update(total)
        with tqdm(total=total, initial=self.step, unit="update", disable=ranks.rank() > 0 or None) as bar:
            while self.step < total:
                self.step += 1
                self._seed()
                self._started = time.perf_counter()
                yield self.step
                bar.update()
                if self.step <= first + 1:  # the second update is the first to begin with Adam's moments
                    self._compare_with_plan(aloud=self.step == first)
                self._after_update(total)
        self._stage = "saving"
        self._soundness.check_at_the_end(self.step)

    def _after_update(self, total: int) -> None:
        self._mark()
        self._soundness.check()
        stop, every = self._stop.agreed() if self.step < total else None, self.config.save_steps
        is_due = every and (self.step % every == 0 or self.step == total)
        if self._saver and (stop or is_due or (self.best and self.best["step"] == self.step)):
            self._saver.save()
        if stop:
            advice = "Pass --resume to go on." if self.folder else "With no --output_dir, nothing was saved."
            log.say(message := f"Stopped by {stop[0]} after update {self.step} of {total}. {advice}")
            ending.report("stopped", message)
            self._saver = None
            raise SystemExit(stop[1])

    def overdue_stop(self) -> tuple[str, int] | None:
        is_busy = self._stage == "updating" and not rescue.weights_at_rest.locked()
        if is_busy and (stop := self._stop.overdue()):
            return f"Stopped by {stop[0]} during update {self.step} of {self.records.summary['updates']}.", stop[1]
        return None

    def _seed(self) -> None:
        """Each update's random state follows from its number, so a resumed run has the same."""
        seed = int(np.random.SeedSequence([self.config.seed, self.step, ranks.rank()]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def _resume(self, parts: Mapping[str, checkpoints.Resumable]) -> None:
        folder = self.records.folder  # on the first rank alone
        if folder and (not self.checkpoint or (folder / output_folder.FINISHED).exists()):
            output_folder.keep_records(folder)
        if not self.checkpoint:
            if self.config.resume:
                log.say(f"--resume found no checkpoint in {self.folder}; starting afresh.")
            return self.records.open({})
        watchdog.enter("resuming")
        for name, state in self.checkpoint.restore(parts).items():
            self._progress[name].load_state(state)
        manifest = self.checkpoint.manifest
        self.step, self.best = manifest["step"], manifest.get("best")
        if self.best and not self.checkpoint.folder.with_name(f"step-{self.best['step']}").exists():
            self.best = None
        self._soundness = Soundness(manifest["skipped_updates"], manifest.get("doubts", 0))
        log.warnings[:0] = [warning for warning in manifest["warnings"] if warning not in log.warnings]
        if folder:
            checkpoints.set_aside_after(folder, self.step)
        self.records.open(manifest["record_sizes"])
        log.say(f"Resumed from {self.checkpoint.folder}, after update {self.step}.")
        if changes := self._identity.changes():
            log.warn(f"Changed after update {self.step}: {changes}.")

    def record(self, outcome: Verdict, metrics: Mapping[str, Any], evaluates: bool = False) -> None:
        """From here on the update cannot be lost, even if its evaluation fails. `evaluates` asks for an extra one."""
        self._soundness.count_update(self.step, outcome, metrics)
        every, is_last = self.config.eval_steps, self.step == self.records.summary["updates"]
        evaluates = evaluates or is_last or bool(every and self.step % every == 0)
        self._mark(unrecorded={"metrics": dict(metrics), "evaluates": evaluates})
        self._complete(metrics, evaluates)

    def _complete(self, metrics: Mapping[str, Any], evaluates: bool) -> None:
        self.metrics = metrics = {**metrics, **(self._evaluate() if evaluates and self._evaluate else {})}
        self._soundness.count_evaluation(metrics)
        name, sign = self.config.best_by
        value = metrics.get(name, math.nan)
        if (
            self.config.keep_best
            and math.isfinite(value)
            and (not self.best or sign * (value - self.best["value"]) > 0)
        ):
            self.best = {"step": self.step, "metric": name, "value": value}
        common = {"update_s": time.perf_counter() - self._started, "skipped_updates": self.skipped}
        self.records.add_metrics({"step": self.step, **metrics, **common, **machine.usage()})
        shown = [name for name in self.config.headline if metrics.get(name) is not None]
        figures = "".join(f"{name} {metrics[name]:<8.4g} " for name in shown)
        total = self.records.summary["updates"]
        log.say_to_people(f"Update {self.step:>{len(str(total))}}/{total}  {figures}{common['update_s']:.1f} s")

    def _compare_with_plan(self, aloud: bool) -> None:
        where, planned, measured = self.plan.against_measured()
        self.records.summary["memory"] = {"where": where, "planned_gib": planned, "measured_gib": measured}
        if aloud:
            log.say(f"Peak {where}: planned {planned:.2f} GiB, measured {measured:.2f} GiB.")

    def _description(self) -> dict[str, Any]:
        return {
            "identity": self._identity.known | self._digests.result(),
            "flags": self._identity.flags,
            "code": self._identity.code,
            "has_chats": self.workload.main.record.get("has_chats"),
            "chunks": asdict(self.plan.chunks),
            "warnings": log.warnings,
        }

    def _mark(self, unrecorded: dict[str, Any] | None = None) -> None:
        if self._saver:
            counts = {"step": self.step, "skipped_updates": self.skipped, "doubts": self._soundness.doubts}
            manifest = counts | {"record_sizes": self.records.sizes(), "best": self.best, "unrecorded": unrecorded}
            self._saver.mark(manifest, {name: part.state() for name, part in self._progress.items()})

    def save_model(self, role: str, model: Trained | WeightAverage, tokenizer: Tokenizer) -> None:
        if self.folder:
            folder = self.folder / self.workload.outputs[role]
            averaged = model.parts if isinstance(model, WeightAverage) else {}
            save_on_all_ranks(model.module, averaged, tokenizer, folder, self.config.save_format)
            log.say(f"Saved the {role} in {folder}.")

    def save_after(self, error: BaseException) -> None:
        """Saves the last finished update, and adds how to go on to the error."""
        if self._saver and not isinstance(error, Diverged):
            with watchdog.patient():
                error.add_note(advice := rescue.attempt().advice)
            if isinstance(error, SystemExit):  # whose notes nothing prints
                log.say(advice)

    def finish(self) -> None:
        if best := self.best:
            self.records.summary["best"] = best
            checkpoint = shlex.quote(f"{self.folder}/checkpoints/step-{best['step']}")
            log.say(
                f"Update {best['step']} evaluated best, with {best['metric']} {best['value']:.4g}. To get its model: "
                f"dschat export {checkpoint} --output_dir DIR"
            )
        self.records.write_summary()
        ranks.barrier()
        folder = self.records.folder
        if folder and self._stage == "saving" and output_folder.holds_a_model(folder, self.workload.outputs.values()):
            manifest = self._description() | {"step": self.step, "is_portable": True}
            output_folder.mark_finished(folder, self.workload.outputs.values(), manifest)


@contextmanager
def started(config: RunConfig) -> Iterator[Run]:
    stop = StopRequest(config.max_runtime)
    log.start_afresh()
    if config.enable_wandb:
        require(["wandb"], "--enable_wandb")
    zero.join_job(config.stall_timeout)
    stack = ExitStack()
    run = Run(config, stop, stack)
    with watchdog.watching(config.stall_timeout, run.overdue_stop), stack:
        if not config.output_dir:
            log.warn("There is no --output_dir, so no model, metrics or checkpoints will be saved.")
        for note in config.notes_on_idle_flags():
            log.say(note)
        stack.callback(run.records.close)
        try:
            yield run
            run.finish()
        except AlreadyFinished:
            ranks.barrier()
        except BaseException as error:
            if not ranks.tells_of_a_lost_rank(error):
                run.save_after(error)
                raise
            lost = RunError(f"Another rank has gone in the phase: {watchdog.phase()}. {watchdog.KILLED}")
            run.save_after(lost)
            raise lost from None
