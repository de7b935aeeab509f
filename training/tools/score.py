"""Prints a reward model's score for each answer to a prompt, as step 3 would give it, or for each text as it is.

It runs in fp32 on CPU.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import torch

from dschat.utils import log
from dschat.utils.configs import EOT_TOKEN
from dschat.utils.data.conversation import Conversation, read_messages, structured
from dschat.utils.data.reward_format import RewardFormat
from dschat.utils.flags.command_line import Parser
from dschat.utils.model.files.loading import load_frozen
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import find_tokenizer
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.packing import Pack

CPU = torch.device("cpu")


def parser_for_scoring(prog: str, description: str | None) -> Parser:
    """A parser with the flags that `score_texts` reads."""
    parser = Parser(prog=prog, description=description)
    parser.add_argument("--model_name_or_path", required=True, help="Step 2's folder, or any sequence classifier.")
    parser.add_argument("--tokenizer_name_or_path", help="For a folder that lacks its tokenizer.")
    parser.add_argument("--reward_label", help="The classifier's label to score. Default: the last.")
    parser.add_argument("--add_eot_token", action="store_true", help="For a model that was trained with this flag.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the model.")
    return parser


@torch.no_grad()
def score_texts(args: argparse.Namespace, texts: Sequence[str], asked: Conversation | None = None) -> list[float]:
    """The reward model's score for each text. With `asked`, the texts are answers to that conversation."""
    source = ModelSource(args.model_name_or_path, "--model_name_or_path", args.trust_remote_code)
    tokenizer = find_tokenizer(source, args.tokenizer_name_or_path)
    added_token = EOT_TOKEN if args.add_eot_token else None
    reader = RewardReader(source, tokenizer, label=args.reward_label, added_token=added_token)
    if asked:
        reward_format = RewardFormat(reader)
        sequences = [reward_format.tokens(asked, text) for text in texts]
    else:
        sequences = [reader.tokens_of_text(text) for text in texts]

    model = load_frozen(reader.spec, torch.float32, CPU)
    too_long = [ids for ids in sequences if len(ids) > reader.limit]
    if too_long:
        log.warn(f"{len(too_long)} text(s) exceed the model's {reader.limit} positions and lose their start.")
    scores = []
    for ids in sequences:
        pack = Pack.ending([reader.fitted(ids)], CPU)
        scores.append(float(model(pack)))
    return scores


def _conversation(args: argparse.Namespace) -> Conversation | None:
    """The conversation in --prompt or --messages, or None if both are empty."""
    if args.prompt:
        return Conversation(args.prompt)
    if args.messages:
        parsed = structured("The command", "--messages", args.messages)
        if messages := read_messages("The command", "--messages", parsed):
            return Conversation(messages)
    return None


def main(argv: Sequence[str]) -> None:
    parser = parser_for_scoring("dschat score", __doc__)
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--prompt", help="It is laid out in the model's own format, with each --answer.")
    given.add_argument("--messages", help="In place of --prompt: a chat's messages, as JSON.")
    given.add_argument("--text", action="append", help="A whole text, read as it is. Repeat it for more.")
    parser.add_argument("--answer", action="append", help="Repeat it for more answers.")
    args = parser.parse_args(argv)
    asked = _conversation(args)
    has_answers = asked is not None and args.answer
    has_only_texts = args.text and not args.answer
    if not has_answers and not has_only_texts:
        parser.error("give --text, or else --answer with --prompt or --messages")
    with redirect_stdout(sys.stderr):
        scores = score_texts(args, args.answer or args.text, asked)
    print(*scores, sep="\n")
