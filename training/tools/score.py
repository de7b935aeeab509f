"""Prints a reward model's score for each answer to a prompt, as step 3 would give it, or for each text as it is.

It runs in fp32 on CPU.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial

import torch

from dschat.utils import log
from dschat.utils.command_line import Parser
from dschat.utils.config import EOT_TOKEN
from dschat.utils.data.conversation import Conversation, read_messages, structured
from dschat.utils.data.reward_format import RewardFormat
from dschat.utils.model.files.loading import load_frozen
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import find_tokenizer
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.packing import Pack

CPU = torch.device("cpu")


def parser_for_scoring(prog: str, description: str | None) -> Parser:
    parser = Parser(prog=prog, description=description)
    parser.add_argument("--model_name_or_path", required=True, help="Step 2's folder, or any sequence classifier.")
    parser.add_argument("--tokenizer_name_or_path", help="For a folder that lacks its tokenizer.")
    parser.add_argument("--reward_label", help="The classifier's label to score. Default: the last.")
    parser.add_argument("--add_eot_token", action="store_true", help="For a model that was trained with this flag.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the model.")
    return parser


@torch.no_grad()
def score_texts(args: argparse.Namespace, texts: Sequence[str], asked: Conversation | None = None) -> list[float]:
    """With `asked`, the texts are answers to it."""
    source = ModelSource(args.model_name_or_path, "--model_name_or_path", args.trust_remote_code)
    tokenizer = find_tokenizer(source, args.tokenizer_name_or_path)
    reader = RewardReader(source, tokenizer, args.reward_label, EOT_TOKEN if args.add_eot_token else None)
    read = partial(RewardFormat(reader).tokens, asked) if asked else reader.tokens_of_text
    tokens, model = list(map(read, texts)), load_frozen(reader.spec, torch.float32, CPU)
    if cut := sum(len(ids) > reader.limit for ids in tokens):
        log.warn(f"{cut} text(s) exceed the model's {reader.limit} positions and lose their start.")
    return [float(model(Pack.ending([reader.fitted(ids)], CPU))) for ids in tokens]


def main(argv: Sequence[str]) -> None:
    parser = parser_for_scoring("dschat score", __doc__)
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--prompt", help="It is laid out in the model's own format, with each --answer.")
    given.add_argument("--messages", help="In place of --prompt: a chat's messages, as JSON.")
    given.add_argument("--text", action="append", help="A whole text, read as it is. Repeat it for more.")
    parser.add_argument("--answer", action="append", help="Repeat it for more answers.")
    args = parser.parse_args(argv)
    prompt = args.prompt or (
        args.messages
        and read_messages("The command", "--messages", structured("The command", "--messages", args.messages))
    )
    if not (prompt and args.answer) and not (args.text and not args.answer):
        parser.error("give --text, or else --answer with --prompt or --messages")
    with redirect_stdout(sys.stderr):
        scores = score_texts(args, args.answer or args.text, Conversation(prompt) if prompt else None)
    print(*scores, sep="\n")
