"""Prints the answers of a base model and of its fine-tuned version to the same few questions."""

import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.api import print_answers

QUESTIONS = {
    "English": ["Why does ice float?", "How do I keep bread fresh?", "Explain a solar eclipse to a child."],
    "Chinese": ["冰为什么会浮在水上？", "怎样让面包保持新鲜？", "请给孩子讲讲日食。"],
    "Japanese": ["氷はなぜ水に浮くの？", "パンを長持ちさせるには？", "日食を子どもに説明して。"],
    "Korean": ["얼음은 왜 물에 뜨나요?", "빵을 신선하게 보관하려면?", "일식을 아이에게 설명해 주세요."],
}


def main(argv: Sequence[str]) -> None:
    print_answers(argv, QUESTIONS)
