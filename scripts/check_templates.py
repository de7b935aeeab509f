"""Tries tools under the real chat templates in the trl wheel, and prints the table of docs/tools.md.

For each template that shows tools, a tiny model learns one episode as plain transformers renders it. `dschat eval` must
then complete that episode, and SFT must train the turns that the model has written and nothing else.

    python scripts/check_templates.py [NAME ...]
"""

import io
import os
import re
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import parrots
import tiny
import trl
from test_templates import TOOLS, calling, result, shop, trained_texts

import dschat
from dschat.api import UserError

# The wheel has no tokenizers, so whatever looks like a control token in a template becomes one.
SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{4,}\]|</assistant>'
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
QUESTION = {"role": "user", "content": "How many nuts?"}
CALL = calling({"item": "nut"})
REPLY = {"role": "assistant", "content": "It is 4."}
# What each family's model ends a turn with, by its generation_config.json. The first is its EOS.
ENDINGS = {
    "gptoss": ["<|return|>", "<|call|>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "llama": ["<|eot_id|>"],
    "mistral": ["</s>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "laguna": ["</assistant>"],
    "muse": ["<|eot|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "": ["<|im_end|>"],
}


def render(tokenizer: Any, messages: list[dict[str, Any]], as_prompt: bool = True) -> str:
    return tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=as_prompt)


def lesson_of(tokenizer: Any, endings: list[str]) -> list[str]:
    """The prompt, the call, what follows that and the reply, cut out of whole renderings at the family's endings."""
    ending = re.compile("|".join(map(re.escape, endings)))

    def turn(chat: list[dict[str, Any]], following: dict[str, Any]) -> tuple[str, str]:
        prompt = render(tokenizer, chat[:-1])
        finished = render(tokenizer, chat, as_prompt=False)
        # A cue may hold thinking tags that a finished turn lacks.
        shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt, finished]))
        text = finished[len(shared) :]
        if prompt.rstrip().endswith("<think>") and "</think>" not in text:
            text = "</think>" + text
        continued = render(tokenizer, [*chat, following])
        if not ending.search(text):  # the next message's first token ends it
            last_words = text[-8:]
            text += continued.rpartition(last_words)[2]
        return text[: ending.search(text).end()], continued  # type: ignore[union-attr]

    call, with_result = turn([QUESTION, CALL], result("4"))
    reply, _ = turn([QUESTION, CALL, result("4"), REPLY], QUESTION)
    return [render(tokenizer, [QUESTION]), call, with_result.rpartition(call[-30:])[2], reply]


def without_bare_thinking(turn: str) -> str:
    """Some templates write empty thinking into a chat's last turn alone."""
    return re.sub(r"^\s*(<think>)?\s*</think>", "", turn).strip()


def check(name: str, template: str, folder: Path) -> str | None:
    """What came of it, or None if the template shows no tools."""
    endings = next(tokens for family, tokens in ENDINGS.items() if family in name)
    special = list(dict.fromkeys([*endings, *re.findall(SPECIAL, template)]))
    tags = [tag for tag in TAGS if tag in template]
    tokenizer = parrots.tokenizer(template, special, tags)
    prompt = ""
    with suppress(Exception):
        prompt = render(tokenizer, [QUESTION])
    if "stock" not in prompt:
        return None

    lesson = lesson_of(tokenizer, endings)
    tokenizer = parrots.tokenizer(template, special, tags, lesson)
    log = io.StringIO()
    try:
        with redirect_stdout(log):
            dschat.train(
                "eval",
                model_name_or_path=parrots.train(folder / "model", tokenizer, [lesson]),
                eval_data_path=[{"prompt": [QUESTION]}],
                tools=shop["stock"],
                reward_function=lambda completion_ids: [{"score": 1, "ids": ids} for ids in completion_ids],
                greedy=True,
                max_answer_seq_len=200,
                data_output_path=folder / "cache",
                output_dir=folder,
            )
    except UserError as error:
        return "Refused: " + re.split(r"[,.] ", str(error))[0]

    (answer,) = tiny.read_jsonl(folder / "answers.jsonl")
    _, tool_message, reply = [*answer["messages"], {}, {}][:3]
    sampled = tokenizer.decode(answer["details"]["lambda/ids"])
    if sampled != "".join(lesson[1:]) or (tool_message.get("content"), reply.get("content")) != ("4", REPLY["content"]):
        return f"WRONG EPISODE: {sampled!r} for {lesson[1:]}, read as {answer['messages']}"
    trained, _ = trained_texts(tokenizer, [QUESTION, CALL, result("4"), REPLY])
    if list(map(without_bare_thinking, trained)) != list(map(without_bare_thinking, lesson[1::2])):
        return f"WRONG MASK: {trained} for {lesson[1::2]}"
    return "Works, with " + re.findall(r"turns are read by (.*)\.", log.getvalue())[0]


def main(names: list[str]) -> int:
    by_outcome = defaultdict(list)
    for file in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja")):
        if file.stem in names if names else not file.stem.endswith("_training"):
            with tempfile.TemporaryDirectory() as folder:
                outcome = check(file.stem, file.read_text(encoding="utf-8"), Path(folder))
            if outcome:
                by_outcome[outcome].append(file.stem)
    print(f"TRL {trl.__version__}\n\n| Result | Count | Templates |\n|---|---|---|")
    for outcome, stems in sorted(by_outcome.items(), reverse=True):
        print(f"| {outcome} | {len(stems)} | {', '.join(stems)} |")
    return int(any(outcome.startswith("WRONG") for outcome in by_outcome))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
