"""Says whether a run fits and how long it takes, with no weights. Exits with 0 if it fits, and 3 if not."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dschat.entry import import_command
from dschat.recipes import RECIPES
from dschat.utils import log
from dschat.utils.errors import DoesNotFit, UserError
from dschat.utils.flags.command_line import Parser
from dschat.utils.flags.resumed import ANSWERING_COMMANDS
from dschat.utils.flags.shared import RunConfig
from dschat.utils.job import ranks
from dschat.utils.model.rates import CARDS, CPU, USUAL_CARD, Rates, listed_rates
from dschat.utils.plan.describing import crawling, describe_plan, run_time, verdict
from dschat.utils.plan.machine import GIB, Machine
from dschat.utils.plan.measuring import with_measured_rates
from dschat.utils.plan.planner import Plan, make_plan
from dschat.utils.plan.workload import Describe
from dschat.utils.runtime.advice import with_advice
from dschat.utils.runtime.longest_row import longest_row
from dschat.utils.runtime.outlook import Outlook
from dschat.utils.runtime.placement import place


class Planned(NamedTuple):
    config: RunConfig
    describe: Describe
    plan: Plan
    placement: str  # which the plan has chosen, and why
    outlook: Outlook | None


def _parser(script: str | None) -> Parser:
    usage = "%(prog)s STEP <that step's flags> [--gpus N] [--nodes M] [--card NAME] [--json]"
    epilog = (
        f"--gpu_memory_gib defaults to that of --card, or else to {USUAL_CARD.memory_gib}. Without --host_memory_gib, "
        "host RAM is not checked."
    )
    parser = Parser(prog="dschat plan", usage=usage, description=__doc__, epilog=epilog, allow_abbrev=False)
    if script is None:
        parser.add_argument("step", choices=RECIPES)
    parser.add_argument("--nodes", type=int, default=1, help="Each has --gpus cards. Default: 1.")
    devices = parser.add_mutually_exclusive_group()
    card_help = f"Take its memory and listed rates. Default: measure the card at hand, or take the {USUAL_CARD.name}."
    devices.add_argument("--card", type=str.upper, choices=CARDS, help=card_help)
    devices.add_argument("--cpu", action="store_true", help="Plan for --gpus ranks on CPU.")
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    return parser


def _rates(args: argparse.Namespace) -> Rates:
    if args.cpu or args.card:
        return CPU if args.cpu else CARDS[args.card]
    return listed_rates(ranks.device()) if torch.cuda.is_available() else USUAL_CARD


def _machine(args: argparse.Namespace, config: RunConfig) -> Machine:
    if args.nodes < 1:
        raise UserError("--nodes must be at least 1.")
    usual_gib = math.inf if args.cpu else CARDS.get(args.card, USUAL_CARD).memory_gib
    return Machine(
        ranks_per_node=config.gpus or 1,
        nodes=args.nodes,
        gpu_bytes=(config.gpu_memory_gib or usual_gib) * GIB,
        host_bytes=(config.host_memory_gib or math.inf) * GIB,
        auto_dtype=torch.float32 if args.cpu else torch.bfloat16,
        rates=_rates(args),
    )


def _outlook(inputs: Any, config: RunConfig, machine: Machine) -> Outlook | None:
    """Only data on this machine is read, so a plan never downloads any."""
    if "data_path" in config.given and config.command not in ANSWERING_COMMANDS:
        absent = [path for path in (*config.data_path, *config.eval_data_path) if not Path(path).exists()]
        if absent:
            log.say(f"This plan goes without the data, since {absent[0]} is no file or folder here.")
        elif getattr(inputs, "tokenizer", None) is None:
            log.say("This plan goes without the data, since the model's tokenizer is not on this machine.")
        else:
            try:
                return inputs.outlook(config, machine)
            except UserError as error:
                log.warn(f"This plan goes without the data, which a run would refuse. {error}")
    return Outlook(config.max_steps) if config.max_steps else None


def planned(argv: Sequence[str], script: str | None = None) -> Planned:
    """`script` is the module of a recipe's main.py, which may be a copy with flags of its own."""
    args, flags = _parser(script).parse_known_args(argv)
    recipe = getattr(import_command(script), "RECIPE", None) if script else RECIPES[args.step]
    if recipe is None:
        raise UserError("--plan needs a script that sets RECIPE, as each step's main.py does.")
    config = recipe.flags.parse(flags, is_planning=True)
    inputs = recipe.inputs(config)
    machine = _machine(args, config)
    outlook = _outlook(inputs, config, machine)
    placement = place(config, inputs.workload, machine)
    plan = make_plan(config.compute, inputs.workload(config), machine)
    if not args.card and machine.has_cuda == torch.cuda.is_available():
        plan = with_measured_rates(plan)
    return Planned(config, inputs.workload, with_advice(config, inputs.workload, plan), placement, outlook)


def plan_for(argv: Sequence[str], script: str | None = None) -> Plan:
    return planned(argv, script).plan


def main(argv: Sequence[str], script: str | None = None) -> int:
    if script is None and not set(argv) & {*RECIPES, "-h", "--help"}:
        raise UserError(f"Name the command to plan, as in `dschat plan sft ...`. It is one of {', '.join(RECIPES)}.")
    args, _ = _parser(script).parse_known_args(argv)
    with redirect_stdout(sys.stderr):
        config, describe, plan, placement, outlook = planned(argv, script)
        longest_tokens, on_the_longest = longest_row(config, describe, plan)
    if args.json:
        hours = outlook and outlook.updates * sum(plan.seconds_by_phase(outlook.lengths).values()) / 3600
        more = {"longest_tokens": longest_tokens, "updates": outlook and outlook.updates, "hours": hours}
        print(json.dumps(plan.as_json() | more, indent=1))
    else:
        lines = [placement, describe_plan(plan), outlook and run_time(plan, *outlook), on_the_longest, verdict(plan)]
        if plan.slowdown > 1:
            lines.append(crawling(plan))
        print(*filter(None, lines), sep="\n")
    return 0 if plan.fits else DoesNotFit.exit_status
