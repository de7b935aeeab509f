"""What prompt_eval.py and rw_eval.py do with their few texts, under DeepSpeed-Chat's flags."""

import argparse
from collections.abc import Mapping, Sequence

from dschat.tools.score import parser_for_scoring, score_texts
from dschat.tools.speaker import Speaker
from dschat.utils import log
from dschat.utils.configs import EOT_TOKEN
from dschat.utils.errors import printable
from dschat.utils.flags.command_line import Parser
from dschat.utils.model.files.source import ModelSource

UNUSED = {"num_beam_groups": 1, "top_k": 4, "penalty_alpha": 0.6}  # of searches that transformers has dropped


def _parse(argv: Sequence[str], languages: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="prompt_eval.py", description="Prints the answers of a base model and of its fine-tuned version."
    )
    parser.add_argument("--model_name_or_path_baseline", required=True)
    parser.add_argument("--model_name_or_path_finetune", required=True)
    parser.add_argument("--num_beams", type=int, default=1)
    parser.add_argument("--num_return_sequences", type=int, default=1, help="More than --num_beams are sampled.")
    parser.add_argument("--max_new_tokens", type=int, default=100)
    parser.add_argument("--language", choices=languages, default=languages[0])
    parser.add_argument("--add_eot_token", action="store_true")
    parser.add_argument("--tokenizer_name_or_path", help="For a folder that lacks its tokenizer.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the models.")
    for name, default in UNUSED.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="Accepted; it has no effect.")
    return parser.parse_args(argv)


def print_answers(argv: Sequence[str], questions: Mapping[str, Sequence[str]]) -> None:
    """Puts the `questions` of one language to a base model and to its fine-tuned version."""
    args = _parse(argv, list(questions))
    for name, default in UNUSED.items():
        if getattr(args, name) != default:
            log.say(f"--{name} has no effect: there is no group beam search or contrastive search.")

    speakers = {}
    for role in ("baseline", "finetune"):
        flag = f"model_name_or_path_{role}"
        source = ModelSource(getattr(args, flag), f"--{flag}", args.trust_remote_code)
        speakers[role] = Speaker(source, args.tokenizer_name_or_path, EOT_TOKEN if args.add_eot_token else None)
    options = {
        "num_beams": args.num_beams,
        "num_return_sequences": args.num_return_sequences,
        "do_sample": args.num_return_sequences > args.num_beams,
    }
    for question in questions[args.language]:
        prompt = speakers["finetune"].prompt([], question)
        for role, speaker in speakers.items():
            print(f"========== {role.capitalize()} ==========")
            for answer in speaker.search(prompt, args.max_new_tokens, **options):
                print(printable(f"{prompt}{answer}\n"))


def print_scores(argv: Sequence[str], pairs: Sequence[tuple[str, str, str]]) -> None:
    """Has a reward model score both answers of each pair, which is a prompt, a good answer and a bad one."""
    parser = parser_for_scoring("rw_eval.py", "Scores a few good and bad answers with a reward model.")
    parser.add_argument("--num_padding_at_beginning", type=int, default=1, help="Accepted, and not needed.")
    texts = [prompt + answer for prompt, good, bad in pairs for answer in (good, bad)]
    scores = iter(score_texts(parser.parse_args(argv), texts))
    for prompt, good, bad in pairs:
        print(f"prompt: {prompt}\ngood_ans: {good}\nbad_ans: {bad}")
        print(f"good_ans score: {next(scores)}\nbad_ans score: {next(scores)}\n")
