"""What we add to a saved chat template, so that plain transformers lays a chat out as it was in training.

The additions stand between two marks, and dschat takes them off again when it loads the folder.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

Template = str | dict[str, str] | None  # A tokenizer may have several templates, by name.
OPENING = "{# added by dschat #}"
CLOSING = "{# end of dschat #}"
ADDITION = re.compile(f"{re.escape(OPENING)}.*?{re.escape(CLOSING)}", re.DOTALL)
PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{(\w[\w .-]*)\}")  # a prompt template's field, or one of its escapes
ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}


def _literal(value: Any) -> str:
    """Writes a value in Jinja. Users' text stays inside its quotes, and cannot pass for our mark."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if value is None:
        return "none"
    return json.dumps(value, ensure_ascii=False).replace("dschat #}", "dschat \\u0023}")


def _laid_out(prompt_template: str) -> str | None:
    """Returns a Jinja expression that puts a user's message into the prompt template.

    It returns None if the template needs more than the message.
    """
    fields = {name for name in PLACEHOLDER.findall(prompt_template) if name}
    if len(fields) != 1:
        return None
    pieces = []
    position = 0
    for match in PLACEHOLDER.finditer(prompt_template):
        pieces.append(_literal(prompt_template[position : match.start()]))
        pieces.append("message['content']" if match[1] else _literal(ESCAPES[match[0]]))
        position = match.end()
    return " + ".join([*pieces, _literal(prompt_template[position:])])


def _defaults(record: Mapping[str, Any]) -> list[str]:
    """Returns Jinja statements that set the arguments and messages which the caller has left out."""
    statements = []
    for name, value in record.get("chat_template_kwargs", {}).items():
        if name.isidentifier():
            statements += [f"if {name} is not defined", f"set {name} = {_literal(value)}", "endif"]
    question = _laid_out(record.get("prompt_template") or "")
    if question and (record.get("template_in_chats") or record.get("prompt_format") == "chat"):
        statements += [
            "set laid_out = namespace(messages=[])",
            "for message in messages",
            "if message['role'] == 'user' and message['content'] is string",
            f"set laid_out.messages = laid_out.messages + [{{'role': 'user', 'content': {question} }}]",
            "else",
            "set laid_out.messages = laid_out.messages + [message]",
            "endif",
            "endfor",
            "set messages = laid_out.messages",
        ]
    if text := record.get("system_prompt"):
        content = [{"type": "text", "text": text}] if record.get("reads_only_parts") else text
        system = {"role": "system", "content": content}
        statements += [
            "if messages[0]['role'] not in ['system', 'developer']",
            f"set messages = [{_literal(system)}] + messages",
            "endif",
        ]
    return statements


def _with_additions(source: str, record: Mapping[str, Any], is_scored: bool) -> str:
    before = _defaults(record) if record.get("has_chats") else []
    after = ""
    closing = record.get("reply_closing")
    if is_scored and closing:
        # The whole chat is captured, so that the text which closes the last reply can be cut off.
        is_closed = "messages[-1]['role'] == 'assistant' and not add_generation_prompt"
        is_closed += f" and whole_chat.endswith({_literal(closing)})"
        before.append("set whole_chat")
        output = f"whole_chat[:-{len(closing)}] if {is_closed} else whole_chat"
        after = OPENING + "{% endset %}{{ " + output + " }}" + CLOSING
    if not before:
        return source
    statements = "".join(f"{{% {statement} %}}\n" for statement in before)
    # Jinja drops a newline at the end of a template, as it does the one after a tag.
    body = source.removesuffix("\n")
    last_newline = source[len(body) :]
    return f"{OPENING}\n{statements}{CLOSING}\n{body}{after}{last_newline}"


def with_additions(template: Template, record: Mapping[str, Any], is_scored: bool) -> Template:
    """Returns the template with the format in `record` built in.

    A classifier reads its score at the last token, so a chat that `is_scored` ends at the answer's last word.
    """
    template = without_additions(template)
    if isinstance(template, dict):
        return {name: _with_additions(source, record, is_scored) for name, source in template.items()}
    return template and _with_additions(template, record, is_scored)


def without_additions(template: Template) -> Any:
    if isinstance(template, dict):
        return {name: without_additions(source) for name, source in template.items()}
    if not template or not template.startswith(OPENING):
        return template
    return ADDITION.sub("", template).removeprefix("\n")
