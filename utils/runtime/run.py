"""What every training run does around its updates: fit, resume, record, save and stop."""

import json
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
import xxhash
from tqdm import tqdm

from dschat.utils import log, migrations
from dschat.utils.chunks import Chunks
from dschat.utils.engine import zero
from dschat.utils.engine.ema import WeightAverage
from dschat.utils.engine.pieces import Resumable
from dschat.utils.engine.trained import Trained
from dschat.utils.errors import Diverged, RunError, Stopped, UserError
from dschat.utils.flags import resumed
from dschat.utils.flags.shared import RunConfig
from dschat.utils.job import ranks, rescue, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.job.seeding import seed_all
from dschat.utils.job.stopping import StopRequest
from dschat.utils.model.experts import has_experts
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.model.spec import ModelSpec
from dschat.utils.packages import require
from dschat.utils.plan import machine
from dschat.utils.plan.describing import run_time
from dschat.utils.plan.workload import Describe, Lengths, Workload
from dschat.utils.runtime import checkpoints, output_folder
from dschat.utils.runtime.best import Best
from dschat.utils.runtime.identity import TOOLS, Identity
from dschat.utils.runtime.pace import Pace
from dschat.utils.runtime.records import Records
from dschat.utils.runtime.saver import Saver
from dschat.utils.runtime.sizing import place_run, size_run
from dschat.utils.runtime.soundness import Soundness, Verdict


class AlreadyFinished(Exception):
    """Leaves the body of `started` at once, as a success."""


class Progress(Protocol):
    """A recipe's state beside its models, such as its place in the data. It is JSON, and the same on every rank."""

    def state(self) -> dict[str, Any]: ...
    def load_state(self, state: dict[str, Any]) -> None: ...


class Run:
    """One run in its output folder, from the plan to the saved model. `started` makes it.

    Its methods are called in this order: `claim_folder`, `make_plan`, `check_data` and `set_length`, all before any
    weight loads; then `record` in each turn of `updates`; and `save_model` at the end.
    """

    def __init__(self, config: RunConfig, stop: StopRequest, until_the_end: ExitStack) -> None:
        self.config = config
        self.folder = output_folder.shared_folder(config)
        self.records = Records(config)
        self.checkpoint: checkpoints.Checkpoint | None = None  # that it resumes from
        self.step = 0  # the number of the present update, from 1
        self.total_updates = 0
        self.best = Best(*config.best_by)
        self._stop = stop
        self._until_the_end = until_the_end
        self._soundness = Soundness()
        self._identity = Identity(config, config.values(), None, {})
        self._finished: dict[str, Any] = {}  # the manifest of a finished run in the folder
        self._tools: tuple[str, int] | None = None  # a digest of their descriptions, and the tokens that those take
        self._saver: Saver | None = None
        self._evaluate: Callable[[], Mapping[str, Any]] | None = None
        self._progress: Mapping[str, Progress] = {}
        self._stage: Literal["setting up", "updating", "saving"] = "setting up"

    def claim_folder(self, workload: Workload) -> None:
        """Refuses an --output_dir that this run may not or cannot write, before any time goes into its data."""
        sources = [spec.source for spec in workload.models.values()]
        output_folder.refuse_input_folders(self.folder, workload.outputs.values(), sources)
        if ranks.rank() == 0:
            self._until_the_end.enter_context(output_folder.claimed(self.folder, self.config.resume))
        ranks.barrier()

    def show_tools(self, tools: Any, tokens: int) -> None:
        """Notes the tools that each prompt shows. A checkpoint's limit on prompts grows or shrinks with them."""
        self._tools = xxhash.xxh3_64_hexdigest(json.dumps(tools).encode()), tokens
        config = self.config
        earlier = resumed.newest_manifest(self.folder, config.command) if config.resume else {}
        _, tokens_before = earlier.get("identity", {}).get(TOOLS, ["", tokens])
        if tokens != tokens_before and "max_prompt_seq_len" not in config.given:
            config.settle(max_prompt_seq_len=earlier["flags"]["max_prompt_seq_len"] + tokens - tokens_before)

    def make_plan(self, describe: Describe) -> Chunks:
        """Refuses a run that cannot fit or resume. One that can gets its placement, `workload` and chunks."""
        sources = {spec.source.flag: spec.source for spec in describe(self.config).models.values()}
        file, earlier = self._earlier_run()
        if earlier:
            self._keep_types(earlier, sources)
            if any(has_experts(source.config) for source in sources.values()):
                self.config.settle(train_experts=migrations.stored_flags(earlier)["train_experts"])
        else:
            place_run(self.config, describe)
        self.workload = workload = describe(self.config)
        flags = self.config.values() | {flag.lstrip("-"): source.name for flag, source in sources.items()}
        self._identity = Identity(self.config, flags, file, earlier)
        if self._tools:
            self._identity.add_tools(*self._tools)
        self._identity.add_flags(list(workload.models), self._dtype_of(workload.main))
        keeps_chunks = self.checkpoint and not self._identity.has_other_sizes
        self.plan = size_run(self.config, describe, Chunks(**earlier["chunks"]) if keeps_chunks else None)
        self.records.summary["plan"] = self.plan.as_json()
        self._read_sources(sources if ranks.rank() == 0 else {})
        if earlier:
            for name, digest in self._digests.result().items():
                self._identity.add(name, digest, is_digest=True)
        return self.plan.chunks

    def _earlier_run(self) -> tuple[Path | None, dict[str, Any]]:
        """The manifest of the run that this one resumes, and its file."""
        if not self.config.resume:
            return None, {}
        self._finished = output_folder.finished_run(self.folder)
        self.checkpoint = checkpoints.newest_whole(self.folder, together=True)
        if self.checkpoint:
            return self.checkpoint.folder / checkpoints.MANIFEST, self.checkpoint.manifest
        if self._finished:
            return self.folder / output_folder.FINISHED, self._finished
        return None, {}

    def _keep_types(self, earlier: Mapping[str, Any], sources: Mapping[str, ModelSource]) -> None:
        """The choice between the two 16-bit types is not made again."""
        if self.config.dtype == "auto" and ranks.resolve_dtype("auto") == torch.bfloat16:
            for flag, source in sources.items():
                stored = checkpoints.stored_dtype(earlier, flag)
                source.run_dtype = stored if stored.itemsize == 2 else None

    def _read_sources(self, sources: Mapping[str, ModelSource]) -> None:
        """Fetches the side files that saving needs, and starts on the digests by which checkpoints know the models."""
        for spec in self.workload.models.values():
            if spec.tuning and sources:
                spec.source.base.side_files  # noqa: B018
        self._digests = in_background(
            lambda: {f"the model in {flag}": source.digest for flag, source in sources.items()}
        )

    def _dtype_of(self, spec: ModelSpec) -> str:
        return str(spec.source.run_dtype or ranks.resolve_dtype(self.config.dtype))

    def check_data(self, name: str, digest: str, is_composed: bool = False, origin: str = "") -> None:
        """Refuses to resume on other data."""
        self._identity.add_data(name, digest, is_composed, origin)

    def set_length(self, updates: int, lengths: Lengths) -> None:
        """A run that has finished with so many updates or more is skipped here."""
        log.say(f"The run has {updates} updates. {run_time(self.plan, updates, lengths)}")
        self.records.summary["planned_seconds_by_phase"] = self.plan.seconds_by_phase(lengths)
        self.total_updates = updates
        self.records.summary["updates"] = updates
        if self.config.is_open("num_warmup_steps"):
            self.config.settle(num_warmup_steps=self.config.warmup_updates(updates))
            self._identity.flags["num_warmup_steps"] = self.config.num_warmup_steps
        if self._finished.get("step", 0) >= updates:
            self._identity.earlier = self._finished
            changes = self._identity.changes()
            if changes:
                log.warn(f"Nothing is trained, so these changes have no effect: {changes}.")
            length_flag = "--max_steps" if self.config.max_steps else "--num_train_epochs"
            log.say(
                f"The run in {self.folder} has finished, and these flags ask for no more than its {updates} update(s), "
                f"so it is skipped. Raise {length_flag} to make it longer, or leave out --resume to start afresh."
            )
            raise AlreadyFinished
        if self._finished and not self.checkpoint:
            raise UserError(
                f"The run in {self.folder} has finished after {self._finished['step']} updates, and has no "
                "checkpoint to go on from. To train further, start from its model, in another --output_dir."
            )

    def updates(
        self,
        parts: Mapping[str, Resumable],
        progress: Mapping[str, Progress],
        evaluate: Callable[[], Mapping[str, Any]] | None = None,
    ) -> Iterator[int]:
        """Resumes, and yields the numbers of the updates still to do. The caller ends each with `record`.

        Checkpoints hold the `parts` and the `progress`. `evaluate` gives more metrics, every --eval_steps updates and
        after the last.
        """
        self._progress = progress
        self._evaluate = evaluate
        unrecorded = self._resume(parts)
        self.records.write_summary()
        first = self.step + 1
        self._until_the_end.enter_context(self._stop.listening())  # a signal must not cut the final save short
        self._saver = Saver(
            self.folder, parts, keep=self.config.save_total_limit, description=self._description, saved_step=self.step
        )
        self._mark_boundary()
        self._until_the_end.enter_context(rescue.saving_with(self._saver.rescue))
        self._stage = "updating"
        self._pace = Pace(self.step, self.total_updates)
        if unrecorded:  # the checkpoint's update still lacks its evaluation
            self._begin_update()
            self._evaluate_and_log(**unrecorded)
            self._end_update(self._saver)
        with tqdm(total=self.total_updates, initial=self.step, unit="update", disable=ranks.rank() > 0 or None) as bar:
            while self.step < self.total_updates:
                self.step += 1
                self._begin_update()
                yield self.step
                bar.update()
                if self.step <= first + 1:  # the second update is the first to begin with Adam's moments
                    self._compare_with_plan(aloud=self.step == first)
                self._end_update(self._saver)
        self._stage = "saving"
        self._soundness.check_at_the_end(self.step)
        if self.config.save_minutes:
            self._saver.save_if_there_is_room(sum(self.plan.estimator.disk_bytes()))

    def _resume(self, parts: Mapping[str, Resumable]) -> dict[str, Any] | None:
        """Gives the metrics of the checkpoint's update, if those have yet to be recorded."""
        folder = self.records.folder  # on the first rank alone
        if folder:
            output_folder.make_way(folder, self.workload.outputs.values(), goes_on=bool(self.checkpoint))
        if not self.checkpoint:
            if self.config.resume:
                log.say(f"--resume found no checkpoint in {self.folder}; starting afresh.")
            self.records.open({})
            return None
        watchdog.enter("resuming")
        for name, state in self.checkpoint.restore(parts).items():
            self._progress[name].load_state(state)
        manifest = migrations.completed_manifest(self.checkpoint.manifest)
        self.step = manifest["step"]
        self._take_over_best(self.checkpoint, manifest["best"])
        if manifest["usual_scores"]:
            self.workload.main.record["usual_scores"] = manifest["usual_scores"]
        self._soundness = Soundness(manifest["skipped_updates"], manifest["doubts"])
        log.warnings[:0] = [warning for warning in manifest["warnings"] if warning not in log.warnings]
        if folder:
            checkpoints.set_aside_after(folder, self.step)
        self.records.open(manifest["record_sizes"], manifest["wandb_id"])
        log.say(f"Resumed from {self.checkpoint.folder}, after update {self.step}.")
        changes = self._identity.changes()
        if changes:
            log.warn(f"Changed after update {self.step}: {changes}.")
        return manifest["unrecorded"]

    def _take_over_best(self, checkpoint: checkpoints.Checkpoint, record: dict[str, Any] | None) -> None:
        """The best checkpoint of another evaluation is kept aside, where no later one displaces it."""
        if not record:
            return
        best_folder = checkpoint.folder.with_name(f"step-{record['step']}")
        is_outdated = ranks.gather(best_folder.exists())[0] and not self.best.take_over(record)
        if is_outdated and self.records.folder:
            is_in_use = best_folder == checkpoint.folder
            output_folder.set_aside(self.folder, [] if is_in_use else [best_folder], copied=[best_folder])

    def _begin_update(self) -> None:
        """Each update's random state follows from its number, so a resumed run has the same."""
        seed_all(self.config.seed, self.step, ranks.rank())
        self._update_began = time.perf_counter()

    def _end_update(self, saver: Saver) -> None:
        """Saves a checkpoint if one is due, and stops the run if that was asked for."""
        config = self.config
        self._mark_boundary()
        self._soundness.check()
        is_last = self.step == self.total_updates
        stop = None if is_last else self._stop.agreed()
        is_due = config.save_steps and (self.step % config.save_steps == 0 or is_last)
        is_best = self.best.record and self.best.record["step"] == self.step
        if stop or is_due or is_best:
            saver.save()
        elif config.save_minutes and not is_last:
            next_update_s = time.perf_counter() - self._update_began
            if saver.is_due(60 * config.save_minutes - next_update_s):
                saver.save_if_there_is_room(sum(self.plan.estimator.disk_bytes()))
        if stop:
            reason, status = stop
            self._saver = None
            message = f"Stopped by {reason} after update {self.step} of {self.total_updates}. Pass --resume to go on."
            raise Stopped(message, status)

    def overdue_stop(self) -> Stopped | None:
        """A request to stop that can wait for its update no longer."""
        is_busy = self._stage == "updating" and not rescue.weights_at_rest.locked()
        stop = self._stop.overdue() if is_busy else None
        if not stop:
            return None
        reason, status = stop
        return Stopped(f"Stopped by {reason} during update {self.step} of {self.total_updates}.", status)

    def record(self, outcome: Verdict, metrics: Mapping[str, Any], evaluates: bool = False) -> None:
        """From here on the update cannot be lost, even if its evaluation fails. `evaluates` asks for an extra one."""
        self._soundness.count_update(self.step, outcome, metrics)
        every = self.config.eval_steps
        evaluates = evaluates or self.step == self.total_updates or bool(every and self.step % every == 0)
        self._mark_boundary(unrecorded={"metrics": dict(metrics), "evaluates": evaluates})
        self._evaluate_and_log(metrics, evaluates)

    def _evaluate_and_log(self, metrics: Mapping[str, Any], evaluates: bool) -> None:
        if evaluates and self._evaluate:
            metrics = {**metrics, **self._evaluate()}
        self._soundness.count_evaluation(metrics)
        if self.config.keep_best:
            self.best.offer(self.step, metrics)
        seconds = time.perf_counter() - self._update_began
        common = {"update_s": seconds, "skipped_updates": self._soundness.skipped}
        self.records.add_metrics({"step": self.step, **metrics, **common, **machine.usage()})
        shown = [name for name in self.config.headline if metrics.get(name) is not None]
        figures = "".join(f"{name} {metrics[name]:<8.4g} " for name in shown)
        width = len(str(self.total_updates))
        time_left = self._pace.time_left(self.step)
        log.say(f"Update {self.step:>{width}}/{self.total_updates}  {figures}{seconds:.1f} s{time_left}")

    def _compare_with_plan(self, aloud: bool) -> None:
        where, planned, measured = self.plan.against_measured()
        self.records.summary["memory"] = {"where": where, "planned_gib": planned, "measured_gib": measured}
        if aloud:
            log.say(f"Peak {where}: planned {planned:.2f} GiB, measured {measured:.2f} GiB.")

    def _description(self) -> dict[str, Any]:
        """The part of a manifest that does not depend on the update."""
        main = self.workload.main
        return {
            "identity": self._identity.facts | self._digests.result() | {"--dtype": self._dtype_of(main)},
            "dtypes": {spec.source.flag: self._dtype_of(spec) for spec in self.workload.models.values()},
            "flags": self._identity.flags,
            "code": self._identity.code,
            "has_chats": main.record.get("has_chats"),
            "usual_scores": main.record.get("usual_scores"),
            "wandb_id": self.records.wandb_id,
            "chunks": asdict(self.plan.chunks),
            "warnings": log.warnings,
        }

    def _mark_boundary(self, unrecorded: dict[str, Any] | None = None) -> None:
        """Notes the state that a checkpoint would hold, should the next update fail."""
        assert self._saver
        manifest = {
            "step": self.step,
            "skipped_updates": self._soundness.skipped,
            "doubts": self._soundness.doubts,
            "record_sizes": self.records.sizes(),
            "best": self.best.record,
            "unrecorded": unrecorded,
        }
        self._saver.mark(manifest, {name: part.state() for name, part in self._progress.items()})

    def save_model(self, role: str, model: Trained | WeightAverage, tokenizer: Tokenizer) -> None:
        folder = self.folder / self.workload.outputs[role]
        averaged = model.parts if isinstance(model, WeightAverage) else {}
        zero.save_on_all_ranks(model.module, averaged, tokenizer, folder, self.config.save_format)
        log.say(f"Saved the {role} in {folder}.")

    def save_after(self, error: BaseException) -> None:
        """Saves the last finished update, and adds how to go on to the error."""
        if not self._saver or isinstance(error, Diverged | Stopped):
            return
        with watchdog.patient():
            advice = rescue.attempt().advice
        error.add_note(advice)
        if isinstance(error, SystemExit):  # whose notes nothing prints
            log.say(advice)

    def finish(self) -> None:
        best = self.best.record
        if best:
            self.records.summary["best"] = {name: best[name] for name in ("step", "metric", "value")}
            checkpoint = shlex.quote(f"{self.folder}/checkpoints/step-{best['step']}")
            log.say(
                f"Update {best['step']} evaluated best, with {best['metric']} {best['value']:.4g}. To get its model: "
                f"dschat export {checkpoint} --output_dir DIR"
            )
            self.best.warn_if_the_start_was_better()
        self.records.write_summary()
        ranks.barrier()
        folder = self.records.folder
        outputs = self.workload.outputs.values()
        if folder and self._stage == "saving" and output_folder.holds_a_model(folder, outputs):
            output_folder.mark_finished(folder, outputs, self._description() | {"step": self.step, "is_portable": True})


@contextmanager
def started(config: RunConfig) -> Iterator[Run]:
    """Joins the other ranks, and gives the `Run`. If its body fails, the last finished update is saved."""
    ranks.require_on_node(config.gpus, "gpus" in config.given)
    stop = StopRequest(config.max_runtime)
    log.start_afresh()
    if config.enable_wandb:
        require(["wandb"], "--enable_wandb")
    zero.join_job(config.stall_timeout)
    stack = ExitStack()
    run = Run(config, stop, stack)
    with watchdog.watching(config.stall_timeout, run.overdue_stop), stack:
        for note in config.notes_on_idle_flags():
            log.say(note)
        stack.push(lambda kind, *_: run.records.close(has_failed=kind not in (None, SystemExit, Stopped)))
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
