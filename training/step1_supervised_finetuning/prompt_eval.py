"""Prints the answers of a base model and of its fine-tuned version to the same few questions."""

import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.tools.speaker import Speaker
from dschat.utils import log
from dschat.utils.command_line import Parser
from dschat.utils.config import EOT_TOKEN
from dschat.utils.model.files.source import ModelSource

QUESTIONS = {
    "English": ["Why does ice float?", "How do I keep bread fresh?", "Explain a solar eclipse to a child."],
    "Chinese": ["冰为什么会浮在水上？", "怎样让面包保持新鲜？", "请给孩子讲讲日食。"],
    "Japanese": ["氷はなぜ水に浮くの？", "パンを長持ちさせるには？", "日食を子どもに説明して。"],
    "Korean": ["얼음은 왜 물에 뜨나요?", "빵을 신선하게 보관하려면?", "일식을 아이에게 설명해 주세요."],
}
UNUSED = {"num_beam_groups": 1, "top_k": 4, "penalty_alpha": 0.6}  # of searches that transformers has dropped


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="prompt_eval.py", description=__doc__)
    parser.add_argument("--model_name_or_path_baseline", required=True)
    parser.add_argument("--model_name_or_path_finetune", required=True)
    parser.add_argument("--num_beams", type=int, default=1)
    parser.add_argument("--num_return_sequences", type=int, default=1, help="More than --num_beams are sampled.")
    parser.add_argument("--max_new_tokens", type=int, default=100)
    parser.add_argument("--language", choices=QUESTIONS, default="English")
    parser.add_argument("--add_eot_token", action="store_true")
    parser.add_argument("--tokenizer_name_or_path", help="For a folder that lacks its tokenizer.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the models.")
    for name, default in UNUSED.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="Accepted; it has no effect.")
    args = parser.parse_args(argv)
    for name in (name for name, default in UNUSED.items() if getattr(args, name) != default):
        log.say(f"--{name} has no effect: there is no group beam search or contrastive search.")

    speakers = {}
    for role in ("baseline", "finetune"):
        source = ModelSource(
            getattr(args, f"model_name_or_path_{role}"), f"--model_name_or_path_{role}", args.trust_remote_code
        )
        speakers[role] = Speaker(source, args.tokenizer_name_or_path, EOT_TOKEN if args.add_eot_token else None)
    search = {"num_beams": args.num_beams, "num_return_sequences": args.num_return_sequences}
    for question in QUESTIONS[args.language]:
        prompt = speakers["finetune"].prompt([], question)
        for role, speaker in speakers.items():
            print(f"========== {role.capitalize()} ==========")
            for answer in speaker.answers(
                prompt, args.max_new_tokens, do_sample=args.num_return_sequences > args.num_beams, **search
            ):
                print(f"{prompt}{answer}\n")
