"""Says whether a run fits, from configs alone. Exits with 0 if it does, and 3 if not."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import torch

from dschat.entry import import_command
from dschat.recipes import RECIPES
from dschat.utils.errors import DoesNotFit, UserError
from dschat.utils.flags.command_line import Parser
from dschat.utils.plan.describing import describe_plan, verdict
from dschat.utils.plan.machine import GIB, Machine
from dschat.utils.plan.planner import Plan
from dschat.utils.runtime.sizing import advised_plan

DEFAULT_GPU_GIB = 79  # what an 80 GB card offers


def _parser(script: str | None) -> Parser:
    usage = "%(prog)s STEP <that step's flags> --gpus N [--nodes M] --gpu_memory_gib G --host_memory_gib H [--json]"
    epilog = f"--gpu_memory_gib defaults to {DEFAULT_GPU_GIB}. Without --host_memory_gib, host RAM is not checked."
    parser = Parser(prog="dschat plan", usage=usage, description=__doc__, epilog=epilog, allow_abbrev=False)
    if script is None:
        parser.add_argument("step", choices=RECIPES)
    parser.add_argument("--gpus", type=int, default=1, help="Per node. Default: 1.")
    parser.add_argument("--nodes", type=int, default=1, help="Default: 1.")
    parser.add_argument("--cpu", action="store_true", help="Plan for --gpus ranks on CPU.")
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    return parser


def plan_for(argv: Sequence[str], script: str | None = None) -> Plan:
    """`script` is the module of a recipe's main.py, which may be a copy with flags of its own."""
    args, flags = _parser(script).parse_known_args(argv)
    if args.gpus < 1 or args.nodes < 1:
        raise UserError("--gpus and --nodes must be at least 1.")
    recipe = getattr(import_command(script), "RECIPE", None) if script else RECIPES[args.step]
    if recipe is None:
        raise UserError("--plan needs a script that sets RECIPE, as each step's main.py does.")
    config = recipe.flags.parse(flags, is_planning=True)
    inputs = recipe.inputs(config)
    gpu_gib = config.gpu_memory_gib or (math.inf if args.cpu else DEFAULT_GPU_GIB)
    machine = Machine(
        ranks_per_node=args.gpus,
        nodes=args.nodes,
        gpu_bytes=gpu_gib * GIB,
        host_bytes=(config.host_memory_gib or math.inf) * GIB,
        auto_dtype=torch.float32 if args.cpu else torch.bfloat16,
        has_cuda=not args.cpu,
    )
    return advised_plan(config, inputs.workload(config), inputs.workload, machine)


def main(argv: Sequence[str], script: str | None = None) -> int:
    if script is None and not set(argv) & {*RECIPES, "-h", "--help"}:
        raise UserError(f"Name the command to plan, as in `dschat plan sft ...`. It is one of {', '.join(RECIPES)}.")
    args, _ = _parser(script).parse_known_args(argv)
    with redirect_stdout(sys.stderr):
        plan = plan_for(argv, script)
    print(json.dumps(plan.as_json(), indent=1) if args.json else f"{describe_plan(plan)}\n{verdict(plan)}")
    return 0 if plan.fits else DoesNotFit.exit_status
