"""Talks to a model in the terminal. "clear" forgets the conversation, and "quit" ends it."""

from collections.abc import Sequence

from dschat.tools.speaker import Speaker, Turns
from dschat.utils.errors import printable
from dschat.utils.flags.command_line import Parser
from dschat.utils.flags.shared import FormatFlags
from dschat.utils.model.files.source import ModelSource


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="dschat chat", description=__doc__)
    parser.add_argument("--path", "--model_name_or_path", required=True, help="Model folder, adapter folder or hub id.")
    parser.add_argument("--max_new_tokens", type=int, default=128, help="Most tokens in an answer. Default: 128.")
    saved = "Replaces what was saved with the model, as in training."
    parser.add_argument("--prompt_format", choices=("plain", "chat"), help=saved)
    for name in ("prompt_template", "system_prompt", "chat_template", "chat_template_kwargs"):
        parser.add_argument(f"--{name}", help=saved)
    parser.add_argument("--tokenizer_name_or_path", help="For a folder that lacks its tokenizer.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the model.")
    args = parser.parse_args(argv)
    source = ModelSource(args.path, "--path", args.trust_remote_code)
    speaker = Speaker(source, args.tokenizer_name_or_path, flags=FormatFlags.from_args(args))
    print(f"{__doc__}\nPrompts look like {speaker.prompt([], '...')!r}.")
    history: Turns = []
    while True:
        try:
            question = input("You: ").strip()
        except EOFError:
            return
        if question in ("quit", "exit"):
            return
        if question == "clear":
            history.clear()
        elif question:
            answer = speaker.reply(history, question, args.max_new_tokens)
            answer = answer.partition("Human:")[0].rstrip() if speaker.is_dialogue else answer
            history.append((question, answer))
            print(f"Assistant: {printable(answer.strip())}")
