"""The `dschat` command."""

import argparse
import sys

from dschat.entry import run_module

COMMANDS = {
    "sft": ("step1_supervised_finetuning.main", "step 1: fine-tune on prompts and answers"),
    "reward": ("step2_reward_model.main", "step 2: train a reward model on preference pairs"),
    "dpo": ("step2_dpo_finetuning.main", "fine-tune directly on preference pairs, or on thumbs"),
    "rlhf": ("step3_rlhf_finetuning.main", "step 3: PPO, RLOO or GRPO"),
    "grpo": ("step3_rlhf_finetuning.grpo", "step 3 with GRPO's usual settings: needs a model, data and a reward"),
    "eval": ("step3_rlhf_finetuning.evaluate", "measure a model's reward and pass@k, and save its answers"),
    "sample": ("step3_rlhf_finetuning.sample", "answer prompts, and keep all, the best or pairs to train on"),
    "compare": ("tools.compare", "say which of two models is better, and show their answers side by side"),
    "plan": ("tools.plan", "say whether a run fits, from configs alone"),
    "demo": ("tools.demo", "teach distilgpt2 to write positive text"),
    "score": ("tools.score", "score texts with a reward model"),
    "chat": ("tools.chat", "talk to a model"),
    "serve": ("tools.serve", "put a model behind OpenAI's chat API, on this machine alone"),
    "report": ("tools.report", "write an HTML page about one or more runs"),
    "export": ("tools.export", "write a run's or a checkpoint's models, ready to upload"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="dschat", epilog="dschat COMMAND --help lists a command's flags.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    # The deepspeed launcher puts this flag ahead of the command; the rank is in the environment too.
    argv = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    command = parser.parse_args(argv[:1]).command
    run_module(f"dschat.{COMMANDS[command][0]}", argv[1:])
