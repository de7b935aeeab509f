"""Runs steps 1, 2 and 3 through their launchers, each on the last one's output.

Any other flag goes to the steps that know it.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dschat.recipes import RECIPES
from dschat.utils.errors import RunError, UserError
from dschat.utils.flags.command_line import Parser
from dschat.utils.flags.parser import short_name
from dschat.utils.flags.settings_file import from_anywhere, read_settings
from dschat.utils.flags.shared import ORIGINAL_SPLIT
from dschat.utils.job.ending import Ending, read_ending
from dschat.utils.job.launching import hand_signals_to
from dschat.utils.runtime.checkpoints import list_checkpoints
from dschat.utils.runtime.output_folder import finished_run, holds_a_model, refuse_checkpoints

RECIPES_FOLDER = Path(__file__).resolve().parents[1]
# Each step's command and folder.
STEPS = {
    1: ("sft", "step1_supervised_finetuning"),
    2: ("reward", "step2_reward_model"),
    3: ("rlhf", "step3_rlhf_finetuning"),
}
DEPLOYMENTS = ("single_gpu", "single_node", "multi_node")
GPUS_PER_NODE = 8
# The folder of launchers for the models whose names start in each way.
FAMILY_FOLDERS = {"opt-": "opt", "polyglot-ko-": "polyglot_ko", "starcoder2-": "starcoder2", "starcoder": "starcoder"}


@dataclass(frozen=True)
class Job:
    """One step to run: the command that starts its launcher, and the folder that it writes."""

    step: int
    command: list[str]
    output: Path

    @property
    def folder(self) -> Path:
        """The folder in which the launcher runs."""
        return _step_folder(self.step)


def _step_folder(step: int) -> Path:
    _, folder = STEPS[step]
    return RECIPES_FOLDER / folder


def _step_parser(step: int) -> argparse.ArgumentParser:
    command, _ = STEPS[step]
    return RECIPES[command].flags.parser()


def _is_dry_run(environment: Mapping[str, str]) -> bool:
    return bool(environment.get("DRY_RUN"))


def parser() -> Parser:
    parser = Parser(prog="e2e_rlhf.py", description=__doc__, allow_abbrev=False)
    stages = ["", "0", "1", "2", "3"]
    parser.add_argument("--step", type=int, nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--actor-model", default="1.3b", help="A folder, a hub id, or an OPT size. Default: 1.3b.")
    parser.add_argument("--reward-model", default="350m", help="The model that step 2 starts from. Default: 350m.")
    parser.add_argument("--actor-zero-stage", choices=stages, default="")
    parser.add_argument("--reward-zero-stage", choices=stages, default="")
    parser.add_argument("--output-dir", "--output_dir", default="./output")
    parser.add_argument("--deployment-type", choices=DEPLOYMENTS, default="single_gpu")
    parser.add_argument("--num-gpus", type=int, help="Chooses the deployment type by the number of GPUs.")
    return parser


def _resolve_model(name: str) -> str:
    """The absolute path of a folder, the hub id for an OPT size such as 1.3b, or else the name as it is."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    if re.fullmatch(r"[\d.]+[mb]", name):
        return f"facebook/opt-{name}"
    return name


def _output_name(model: str) -> str:
    """The name of the folder for what is trained from this model."""
    return model.removeprefix("facebook/opt-").rpartition("/")[2]


def find_launcher(step: int, model: str, deployment: str) -> Path:
    """The launcher that is made for this model if there is one, and otherwise the launcher for any model."""
    scripts = _step_folder(step) / "training_scripts"
    name = model.rpartition("/")[2].lower()
    for prefix, family in FAMILY_FOLDERS.items():
        if not name.startswith(prefix) or Path(model).is_dir():
            continue
        # StarCoder's 15b models have no size in their names.
        size = name.removeprefix(prefix).removeprefix("base").lstrip("-") or "15b"
        for file in (f"run_{size}.sh", f"run_{size}_lora.sh"):
            launcher = scripts / family / deployment / file
            if launcher.exists():
                return launcher
    return scripts / "any_model" / deployment / "run.sh"


def _flags_in_file(file: str, actions: Mapping[str, argparse.Action]) -> dict[str, list[str]]:
    """The flags in a --config file. They go on each step's command line, so that they win over its launcher's."""
    flags = {}
    for name, setting in read_settings(file).items():
        action = actions.get(f"--{name}")
        is_switch = action is not None and action.nargs == 0
        if not is_switch:
            flags[f"--{name}"] = setting.texts
        elif setting.as_switch():
            flags[f"--{name}"] = []
        elif f"--no_{name}" in actions:
            flags[f"--no_{name}"] = []
    return flags


def _flags_of_step(step: int) -> dict[str, argparse.Action]:
    """The flags that a step knows, without the short names of the actor's flags: here those mean steps 1 and 2."""
    flags = {}
    for name, action in _step_parser(step)._option_string_actions.items():
        is_short_name = name != f"--{action.dest}" and name == f"--{short_name(action.dest)}"
        if not is_short_name:
            flags[name] = action
    return flags


def _group_by_flag(arguments: Sequence[str]) -> list[list[str]]:
    """Splits a command line into lists of a flag followed by its values."""
    groups: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("--"):
            groups.append(argument.split("=", 1))
        elif groups:
            groups[-1].append(argument)
        else:
            raise UserError(f"{argument} belongs to no flag.")
    return groups


def _values_by_flag(groups: Sequence[list[str]], actions: Mapping[str, argparse.Action]) -> dict[str, list[str]]:
    """Each flag's values, with those from --config beneath the command line's.

    If a flag is repeated, the last one wins, unless it takes a list: then the values add up.
    """
    given: dict[str, list[str]] = {}
    for name, *values in groups:
        takes_a_list = name in actions and actions[name].nargs == "+"
        if takes_a_list:
            given.setdefault(name, []).extend(values)
        else:
            given[name] = values
    for file in given.pop("--config", []):
        given = _flags_in_file(os.path.expanduser(file), actions) | given
    return given


def _prompt_plus_answer(given: Mapping[str, list[str]]) -> int:
    """The length of step 3's longest sequence."""
    total = 0
    for name in ("--max_prompt_seq_len", "--max_answer_seq_len"):
        values = given.get(name, ["256"])
        if len(values) != 1 or not values[0].isdigit():
            raise UserError("--max_prompt_seq_len and --max_answer_seq_len each take a whole number.")
        total += int(values[0])
    return total


def route_flags(extra: Sequence[str]) -> dict[int, list[str]]:
    """For each step, the arguments in `extra` that it knows, with the defaults that the pipeline adds."""
    groups = _group_by_flag(extra)
    known = {step: _flags_of_step(step) for step in STEPS}
    given = _values_by_flag(groups, known[1] | known[2] | known[3])
    # With this split, each step trains on different rows.
    given.setdefault("--data_split", [ORIGINAL_SPLIT])
    has_step_3_length = "--max_prompt_seq_len" in given or "--max_answer_seq_len" in given
    if has_step_3_length and "--max_seq_len" not in given:
        given["--max_seq_len"] = [str(_prompt_plus_answer(given))]

    routed: dict[int, list[str]] = {step: [] for step in STEPS}
    for name, values in given.items():
        steps = [step for step in STEPS if name in known[step]]
        if not steps:
            raise UserError(f"No step has a flag {name}.")
        # Launchers run in their step's folder, where a relative path would mean something else.
        absolute_values = [from_anywhere(name.removeprefix("--"), value) for value in values]
        for step in steps:
            routed[step] += [name, *absolute_values]
    return routed


def _deployment(args: argparse.Namespace) -> str:
    if args.num_gpus is None:
        return args.deployment_type
    if args.num_gpus < 1:
        raise UserError("--num-gpus must be at least 1.")
    if args.num_gpus == 1:
        return "single_gpu"
    if args.num_gpus <= GPUS_PER_NODE:
        return "single_node"
    return "multi_node"


def _as_arguments(settings: Mapping[str, str]) -> list[str]:
    """The flags for the settings that are not empty."""
    arguments = []
    for name, value in settings.items():
        if value:
            arguments += [f"--{name}", value]
    return arguments


def _require_models_for_step_3(steps: Sequence[int], outputs: Mapping[int, Path]) -> None:
    for step in (1, 2):
        if step not in steps and not (outputs[step] / "config.json").exists():
            raise UserError(f"Step 3 needs the model of step {step} in {outputs[step]}. Add {step} to --step.")


def plan_jobs(args: argparse.Namespace, extra: Sequence[str]) -> list[Job]:
    """A job for each step in --step, in order. It checks every step's flags, and runs nothing."""
    actor = _resolve_model(args.actor_model)
    reward = _resolve_model(args.reward_model)
    root = Path(args.output_dir).resolve()
    deployment = _deployment(args)
    outputs = {
        1: root / "actor-models" / _output_name(actor),
        2: root / "reward-models" / _output_name(reward),
        3: root / "step3-models" / _output_name(actor),
    }
    # In a dry run, steps 1 and 2 save nothing, so step 3 plans with the models that they start from.
    is_dry = _is_dry_run(os.environ)
    step_3_actor = actor if is_dry else str(outputs[1])
    step_3_critic = reward if is_dry else str(outputs[2])
    settings = {
        1: {"model_name_or_path": actor, "zero_stage": args.actor_zero_stage},
        2: {"model_name_or_path": reward, "zero_stage": args.reward_zero_stage},
        3: {
            "actor_model_name_or_path": step_3_actor,
            "critic_model_name_or_path": step_3_critic,
            "actor_zero_stage": args.actor_zero_stage,
            "critic_zero_stage": args.reward_zero_stage,
        },
    }
    positionals = {
        1: [str(outputs[1])],
        2: [str(outputs[2])],
        3: [step_3_actor, step_3_critic, "", "", str(outputs[3])],  # The empty ZeRO stages take their defaults.
    }
    routed = route_flags(extra)

    jobs = []
    for step in sorted(set(args.step)):
        flags = _as_arguments(settings[step]) + routed[step]
        # A bad flag of step 3 should not wait for steps 1 and 2.
        _step_parser(step).parse_args(flags)
        launcher = find_launcher(step, reward if step == 2 else actor, deployment)
        command = ["bash", str(launcher), *positionals[step], *flags]
        jobs.append(Job(step, command, outputs[step]))
    if 3 in args.step and not is_dry:
        _require_models_for_step_3(args.step, outputs)
    return jobs


def _run_launcher(command: list[str], folder: Path, environment: dict[str, str]) -> int:
    """Runs a launcher, and hands signals on to it. Returns its exit status once its ranks have ended too."""
    # After a signal, ranks outlive their launcher while they save. The launcher's tee holds this pipe until they end.
    read_end, write_end = os.pipe()
    process = subprocess.Popen(command, cwd=folder, env=environment, pass_fds=[write_end])
    os.close(write_end)
    hand_signals_to(process)
    with open(read_end) as pipe:
        pipe.read()
    return process.wait()


def run_job(job: Job, environment: dict[str, str]) -> None:
    """Runs a step, and returns only if the step says that it has finished."""
    print(f"--- Step {job.step}: {shlex.join(job.command)}", flush=True)
    if _is_dry_run(environment):
        exit_status = _run_launcher(job.command, job.folder, environment)
        ended: Ending | None = "finished"
        message = ""
    else:
        status_file = job.output / "status.json"
        status_file.unlink(missing_ok=True)
        command = [*job.command, "--status_file", str(status_file)]
        exit_status = _run_launcher(command, job.folder, environment)
        ended, message = read_ending(status_file)

    if ended == "stopped":
        print(f"Step {job.step} stopped early, so the later steps do not run. Repeat the command with --resume.")
        raise SystemExit(0 if exit_status == 0 else 1)
    if exit_status or ended != "finished":
        reason = message or f"it ended with status {exit_status}; see above."
        error = RunError(f"Step {job.step} failed: {reason}")
        error.exit_status = exit_status if exit_status > 0 else 1
        raise error


def unfinished(jobs: Sequence[Job]) -> list[Job]:
    """The jobs to run. With --resume, the steps that have finished are left out.

    The last step always runs, and judges for itself whether it has finished: it may be longer now.
    """
    if _is_dry_run(os.environ):
        return list(jobs)
    *earlier_jobs, last_job = jobs
    if "--resume" not in last_job.command:
        # All steps are checked now, before an earlier step can replace the model that a later step's checkpoints need.
        for job in jobs:
            refuse_checkpoints(job.output)
        return list(jobs)

    # Release 0.1 did not mark a run as finished, so a model that step 3's checkpoints need counts as finished too.
    resumes_step_3 = bool(list_checkpoints(last_job.output)) and last_job.step == 3
    done = [job for job in earlier_jobs if finished_run(job.output) or (resumes_step_3 and holds_a_model(job.output))]
    for job in done:
        print(f"--- Step {job.step} has finished in {job.output}, so it is skipped.", flush=True)
    return [job for job in jobs if job not in done]


def main(argv: Sequence[str]) -> None:
    args, extra = parser().parse_known_args(argv)
    jobs = plan_jobs(args, extra)
    # This Python's `deepspeed` comes last, so it is found even if its environment is not activated.
    path = os.environ.get("PATH", "") + os.pathsep + str(Path(sys.executable).parent)
    environment = os.environ | {"PATH": path}
    if args.num_gpus and 1 < args.num_gpus < GPUS_PER_NODE:
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(args.num_gpus))))
    for job in unfinished(jobs):
        run_job(job, environment)
    if not _is_dry_run(os.environ):
        print(f"Done. The last step's output is in {jobs[-1].output}.")
