"""Runs steps 1, 2 and 3 through their launchers, each on the last one's output.

Any other flag goes to the steps that know it.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dschat.recipes import RECIPES
from dschat.utils.command_line import Parser
from dschat.utils.errors import RunError, UserError
from dschat.utils.job.ending import read_ending
from dschat.utils.runtime.checkpoints import list_checkpoints
from dschat.utils.runtime.output_folder import finished_run, holds_a_model, refuse_checkpoints
from dschat.utils.settings_file import from_anywhere, read_settings

RECIPES_FOLDER = Path(__file__).resolve().parents[1]
STEPS = {
    1: ("sft", "step1_supervised_finetuning"),
    2: ("reward", "step2_reward_model"),
    3: ("rlhf", "step3_rlhf_finetuning"),
}
DEPLOYMENTS = {1: "single_gpu", 8: "single_node", 64: "multi_node"}
GPUS_PER_NODE = 8
FAMILY_FOLDERS = {"opt-": "opt", "polyglot-ko-": "polyglot_ko", "starcoder2-": "starcoder2", "starcoder": "starcoder"}


@dataclass(frozen=True)
class Job:
    step: int
    command: list[str]
    output: Path

    @property
    def folder(self) -> Path:
        return RECIPES_FOLDER / STEPS[self.step][1]


def parser() -> Parser:
    parser = Parser(prog="e2e_rlhf.py", description=__doc__, allow_abbrev=False)
    stages = ["", "0", "1", "2", "3"]
    parser.add_argument("--step", type=int, nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--actor-model", default="1.3b", help="A folder, a hub id, or an OPT size. Default: 1.3b.")
    parser.add_argument("--reward-model", default="350m", help="Likewise, what step 2 starts from. Default: 350m.")
    parser.add_argument("--actor-zero-stage", choices=stages, default="")
    parser.add_argument("--reward-zero-stage", choices=stages, default="")
    parser.add_argument("--output-dir", "--output_dir", default="./output")
    parser.add_argument("--deployment-type", choices=DEPLOYMENTS.values(), default="single_gpu")
    parser.add_argument("--num-gpus", type=int, help="Chooses the deployment type by the number of GPUs.")
    return parser


def _model(name: str) -> str:
    if Path(name).is_dir():
        return str(Path(name).resolve())
    return f"facebook/opt-{name}" if re.fullmatch(r"[\d.]+[mb]", name) else name


def _short_name(model: str) -> str:
    return model.removeprefix("facebook/opt-").rpartition("/")[2]


def find_launcher(step: int, model: str, deployment: str) -> Path:
    """The model's own launcher if there is one, and otherwise the one for any model."""
    scripts, name = RECIPES_FOLDER / STEPS[step][1] / "training_scripts", model.rpartition("/")[2].lower()
    candidates = []
    for prefix, family in FAMILY_FOLDERS.items():
        if name.startswith(prefix) and not Path(model).is_dir():
            size = name.removeprefix(prefix).removeprefix("base").lstrip("-") or "15b"
            candidates += [scripts / family / deployment / f"run_{size}{kind}.sh" for kind in ("", "_lora")]
    return next((path for path in candidates if path.exists()), scripts / "any_model" / deployment / "run.sh")


def _flags_in(file: str, actions: Mapping[str, argparse.Action]) -> dict[str, list[str]]:
    """Those of --config. They go on each step's command line, so that they win over its launcher's own."""
    flags = {}
    for name, setting in read_settings(file).items():
        if (action := actions.get(f"--{name}")) is None or action.nargs != 0:
            flags[f"--{name}"] = setting.texts
        elif setting.as_switch():
            flags[f"--{name}"] = []
        elif f"--no_{name}" in actions:
            flags[f"--no_{name}"] = []
    return flags


def route_flags(extra: Sequence[str]) -> dict[int, list[str]]:
    groups: list[list[str]] = []
    for argument in extra:
        if argument.startswith("--"):
            groups.append(argument.split("=", 1))
        elif groups:
            groups[-1].append(argument)
        else:
            raise UserError(f"{argument} belongs to no flag.")
    known = {step: RECIPES[command][0].parser()._option_string_actions for step, (command, _) in STEPS.items()}
    actions, given = known[1] | known[2] | known[3], dict[str, list[str]]()
    for name, *values in groups:
        adds_up = name in actions and actions[name].nargs == "+"
        given[name] = given.get(name, []) * adds_up + values
    for file in given.pop("--config", []):
        given = _flags_in(os.path.expanduser(file), actions) | given
    lengths = [given.get(name, ["256"]) for name in ("--max_prompt_seq_len", "--max_answer_seq_len")]
    if "--max_seq_len" not in given and given.keys() & {"--max_prompt_seq_len", "--max_answer_seq_len"}:
        if not all(len(values) == 1 and values[0].isdigit() for values in lengths):
            raise UserError("--max_prompt_seq_len and --max_answer_seq_len each take a whole number.")
        given["--max_seq_len"] = [str(sum(int(values[0]) for values in lengths))]

    routed: dict[int, list[str]] = {step: [] for step in STEPS}
    for name, values in given.items():
        if not (steps := [step for step in STEPS if name in known[step]]):
            raise UserError(f"No step has a flag {name}.")
        for step in steps:  # launchers run in their step's folder, where a relative path would mean something else
            routed[step] += [name, *(from_anywhere(name[2:], value) for value in values)]
    return routed


def plan_jobs(args: argparse.Namespace, extra: Sequence[str]) -> list[Job]:
    actor, reward, root = _model(args.actor_model), _model(args.reward_model), Path(args.output_dir).resolve()
    deployment = args.deployment_type
    if args.num_gpus is not None:
        if args.num_gpus < 1:
            raise UserError("--num-gpus must be at least 1.")
        deployment = DEPLOYMENTS[1 if args.num_gpus == 1 else 8 if args.num_gpus <= GPUS_PER_NODE else 64]
    outputs = {
        1: root / "actor-models" / _short_name(actor),
        2: root / "reward-models" / _short_name(reward),
        3: root / "step3-models" / _short_name(actor),
    }
    is_dry = bool(os.environ.get("DRY_RUN"))
    inputs = [actor, reward] if is_dry else [str(outputs[1]), str(outputs[2])]
    own = {
        1: {"model_name_or_path": actor, "zero_stage": args.actor_zero_stage},
        2: {"model_name_or_path": reward, "zero_stage": args.reward_zero_stage},
        3: {"actor_model_name_or_path": inputs[0], "critic_model_name_or_path": inputs[1]}
        | {"actor_zero_stage": args.actor_zero_stage, "critic_zero_stage": args.reward_zero_stage},
    }
    routed, jobs = route_flags(extra), []
    for step in sorted(set(args.step)):
        flags = [part for name, value in own[step].items() if value for part in (f"--{name}", value)] + routed[step]
        RECIPES[STEPS[step][0]][0].parser().parse_args(flags)  # a bad flag of step 3 should not wait for steps 1 and 2
        positionals = [*inputs, "", "", str(outputs[3])] if step == 3 else [str(outputs[step])]
        launcher = find_launcher(step, reward if step == 2 else actor, deployment)
        jobs.append(Job(step, ["bash", str(launcher), *positionals, *flags], outputs[step]))
    for step in (1, 2):
        if 3 in args.step and step not in args.step and not is_dry and not (outputs[step] / "config.json").exists():
            raise UserError(f"Step 3 needs the model of step {step} in {outputs[step]}. Add {step} to --step.")
    return jobs


def run_job(job: Job, environment: dict[str, str]) -> None:
    print(f"--- Step {job.step}: {shlex.join(job.command)}", flush=True)
    status_file, is_dry = job.output / "status.json", bool(environment.get("DRY_RUN"))
    if not is_dry:
        status_file.unlink(missing_ok=True)
    command = job.command if is_dry else [*job.command, "--status_file", str(status_file)]
    # After a signal, ranks outlive their launcher while they save. The launcher's tee holds this pipe until they end.
    ends_with_step, held = os.pipe()
    process = subprocess.Popen(command, cwd=job.folder, env=environment, pass_fds=[held])
    os.close(held)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: process.send_signal(received))
    with open(ends_with_step) as pipe:
        pipe.read()
    exit_status = process.wait()
    ended, message = ("finished", "") if is_dry else read_ending(status_file)
    if ended == "stopped":
        print(f"Step {job.step} stopped early, so the later steps do not run. Repeat the command with --resume.")
        raise SystemExit(0 if exit_status == 0 else 1)
    if exit_status or ended != "finished":
        error = RunError(f"Step {job.step} failed: {message or f'it ended with status {exit_status}; see above.'}")
        error.exit_status = exit_status if exit_status > 0 else 1
        raise error


def unfinished(jobs: Sequence[Job]) -> list[Job]:
    """With --resume, those that have not finished. The last step judges for itself: it may be longer now."""
    if os.environ.get("DRY_RUN"):
        return list(jobs)
    if "--resume" not in jobs[-1].command:
        for job in jobs:  # before an earlier step can replace the model that a later one's checkpoints need
            refuse_checkpoints(job.output)
        return list(jobs)
    is_needed = bool(list_checkpoints(jobs[-1].output)) and jobs[-1].step == 3  # release 0.1 left no marks
    done = [job for job in jobs[:-1] if finished_run(job.output) or (is_needed and holds_a_model(job.output))]
    for job in done:
        print(f"--- Step {job.step} has finished in {job.output}, so it is skipped.", flush=True)
    return [job for job in jobs if job not in done]


def main(argv: Sequence[str]) -> None:
    args, extra = parser().parse_known_args(argv)
    jobs = plan_jobs(args, extra)
    # This Python's `deepspeed` comes last, so it is found even if its environment is not activated.
    environment = os.environ | {"PATH": os.environ.get("PATH", "") + os.pathsep + str(Path(sys.executable).parent)}
    if args.num_gpus and 1 < args.num_gpus < GPUS_PER_NODE:
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(args.num_gpus))))
    for job in unfinished(jobs):
        run_job(job, environment)
    if not os.environ.get("DRY_RUN"):
        print(f"Done. The last step's output is in {jobs[-1].output}.")
