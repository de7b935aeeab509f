"""Chat templates of our own, each with the habits of a family around tools. `Habits` says what its model writes."""

from typing import NamedTuple

TOOLS = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
LAST_QUESTION = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
)
EACH_CALL = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}"


class Habits(NamedTuple):
    template: str
    special: str  # its special tokens, of which the first is the EOS
    tags: str  # its other added tokens
    # The assistant's turns in two episodes, each a call and a reply, as they stand in one chat:
    turns: tuple[str, str, str, str]
    several_calls: bool = True


def chatml(call, thinks, cue=""):
    """Results share one turn of the user's, and thinking is dropped before the last question."""
    thinking = (
        "{% if m.role == 'assistant' and loop.index0 > last.question %}"
        "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
    )
    return (
        f"{LAST_QUESTION}{{% if tools %}}<|im_start|>system\n{TOOLS}<|im_end|>\n{{% endif %}}"
        "{% for m in messages %}{% if m.role == 'tool' %}{{ '<|im_start|>user' if loop.previtem.role != 'tool' }}"
        "{{ '\\n<tool_response>\\n' ~ m.content ~ '\\n</tool_response>' }}"
        "{{ '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
        f"{{% else %}}<|im_start|>{{{{ m.role }}}}\n{thinking * thinks}{{{{ m.content }}}}"
        f"{EACH_CALL}{{{{ '\\n' if m.content or not loop.first }}}}<tool_call>\n{call}\n</tool_call>{{% endfor %}}"
        "<|im_end|>\n{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{cue}{{% endif %}}"
    )


def xml(value):
    parameter = "<parameter={{ key }}>\n" + value + "\n</parameter>\n"
    return "<function={{ f.name }}>\n" + EACH_ARGUMENT + parameter + "{% endfor %}</function>"


AS_JSON = "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}"
CHATML_TOKENS = "<|im_end|> <|im_start|>", "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
JSON_CALL = '<tool_call>\n{"name": "stock", "arguments": {"item": "%s"}}\n</tool_call><|im_end|>'
XML_CALL = "<tool_call>\n<function=stock>\n<parameter=item>\n%s\n</parameter>\n</function>\n</tool_call><|im_end|>"
GLM_CALL = "<tool_call>stock<arg_key>item</arg_key><arg_value>%s</arg_value></tool_call><|observation|>"
GEMMA_CALL = '<|tool_call>call:stock{item:<|"|>%s<|"|>}<tool_call|><|tool_response>'
HARMONY_CALL = ' to=functions.stock<|channel|>commentary json<|message|>{"item": "%s"}<|call|>'
LLAMA_CALL = '{"name": "stock", "parameters": {"item": "%s"}}<|eot_id|>'
MISTRAL_CALL = '[TOOL_CALLS]stock[ARGS]{"item": "%s"}</s>'
MISTRAL_LIST = '[TOOL_CALLS] [{"name": "stock", "arguments": {"item": "%s"}, "id": "call00000"}]</s>'

HABITS = {
    "qwen2.5": Habits(
        chatml("{{ f | tojson }}", thinks=False),
        *CHATML_TOKENS,
        (JSON_CALL % "bolt", "17<|im_end|>", JSON_CALL % "nut", "4<|im_end|>"),
    ),
    "qwen3": Habits(
        chatml("{{ f | tojson }}", thinks=True),
        *CHATML_TOKENS,
        (
            JSON_CALL % "bolt",
            "17<|im_end|>",
            "<think>\nlook\n</think>\n\n" + JSON_CALL % "nut",
            "<think>\nsay\n</think>\n\n4<|im_end|>",
        ),
    ),
    "qwen3.5": Habits(
        chatml(xml(AS_JSON), thinks=True, cue="<think>\n"),
        *CHATML_TOKENS,
        (XML_CALL % "bolt", "17<|im_end|>", "look\n</think>\n\n" + XML_CALL % "nut", "say\n</think>\n\n4<|im_end|>"),
    ),
    # It prints a list as Python does.
    "coder": Habits(
        chatml(xml("{{ value }}"), thinks=False),
        *CHATML_TOKENS,
        (XML_CALL % "bolt", "17<|im_end|>", XML_CALL % "nut", "4<|im_end|>"),
    ),
    # It refuses two calls in a turn, and quotes a result.
    "llama3": Habits(
        f"<|start|>system<|body|>\n\n{TOOLS}<|eot_id|>"
        "{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}<|body|>{{ '\\n\\n' }}"
        "{{ raise_exception('One call at a time.') if (m.tool_calls or []) | length > 1 }}"
        f"{EACH_CALL}{{{{ {{'name': f.name, 'parameters': f.arguments}} | tojson }}}}"
        "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content }}{% endfor %}<|eot_id|>{% endfor %}"
        "{{ '<|start|>assistant<|body|>\\n\\n' if add_generation_prompt }}",
        "<|eot_id|> <|start|> <|body|>",
        "",
        (LLAMA_CALL % "bolt", "17<|eot_id|>", LLAMA_CALL % "nut", "4<|eot_id|>"),
        several_calls=False,
    ),
    # It has no cue, and its thinking tags are special tokens.
    "mistral": Habits(
        f"[TOOLS]{TOOLS}[/TOOLS]{{% for m in messages %}}{{% if m.role == 'assistant' %}}"
        "{{ '[THINK]' + m.reasoning_content + '[/THINK]' if m.reasoning_content }}{{ m.content }}"
        f"{EACH_CALL}[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{{{{ f.arguments | tojson }}}}{{% endfor %}}</s>"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}",
        "</s> [TOOLS] [/TOOLS] [THINK] [/THINK] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [INST] [/INST]",
        "",
        (
            "[THINK]look[/THINK]" + MISTRAL_CALL % "bolt",
            "[THINK]say[/THINK]17</s>",
            "[THINK]look[/THINK]" + MISTRAL_CALL % "nut",
            "[THINK]say[/THINK]4</s>",
        ),
    ),
    # It shows the tools before the last question, lists its calls, and insists on their ids.
    "mistral 7b": Habits(
        f"{LAST_QUESTION}{{% for m in messages %}}{{% if m.role == 'user' %}}"
        f"{{% if tools and loop.index0 == last.question %}}[TOOLS] {TOOLS}[/TOOLS]{{% endif %}}"
        "[INST] {{ m.content }}[/INST]{% elif m.role == 'tool' %}"
        "{{ raise_exception('An id has nine characters.') if m.tool_call_id | length != 9 }}"
        '[TOOL_RESULTS] {"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]'
        f"{{% elif m.tool_calls %}}[TOOL_CALLS] [{EACH_CALL}{{{{ (f | tojson)[:-1] }}}}"
        ', "id": "{{ call.id }}"}{{ \', \' if not loop.last }}{% endfor %}]</s>'
        "{% else %}{{ ' ' + m.content }}</s>{% endif %}{% endfor %}",
        "</s> [TOOLS] [/TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [INST] [/INST]",
        "",
        (MISTRAL_LIST % "bolt", " 17</s>", MISTRAL_LIST % "nut", " 4</s>"),
    ),
    # Calls, results and the reply share one turn, and the token that opens a result ends a call.
    "gemma4": Habits(
        "{% macro show(value) %}{% if value is string %}<|\"|>{{ value }}<|\"|>{% elif value is mapping %}{{ '{' }}"
        "{% for key, item in value.items() %}{{ key }}:{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
        "{% elif value is sequence %}[{% for item in value %}{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
        f"{LAST_QUESTION}<|turn>system\n{TOOLS}<turn|>\n{{% for m in messages %}}{{% if m.role == 'tool' %}}"
        "{{ '<|tool_response>' if loop.previtem.role == 'tool' }}response:{{ m.name }}{{ show({'value': m.content}) }}"
        "<tool_response|>{% else %}{% if not (loop.previtem and loop.previtem.role == 'tool') %}"
        "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{% endif %}"
        "{% if m.reasoning_content and loop.index0 > last.question %}"
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
        f"{EACH_CALL}<|tool_call>call:{{{{ f.name }}}}{{{{ show(f.arguments) }}}}<tool_call|>"
        "{{ '<|tool_response>' if loop.last }}{% else %}{{ m.content }}<turn|>\n{% endfor %}{% endif %}{% endfor %}"
        "{{ '<|turn>model\\n' if add_generation_prompt and messages[-1].role != 'tool' }}",
        '<eos> <|turn> <turn|> <|"|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|>',
        "",
        (
            GEMMA_CALL % "bolt",
            "17<turn|>",
            "<|channel>thought\nlook\n<channel|>" + GEMMA_CALL % "nut",
            "<|channel>thought\nsay\n<channel|>4<turn|>",
        ),
    ),
    # It refuses a result with no call, writes one call, drops thinking once there is a reply, and has three closings.
    "gpt-oss": Habits(
        f"<|start|>developer<|message|>{TOOLS}<|end|>{{% for m in messages %}}"
        "{% set replies = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% set is_last = loop.last and not add_generation_prompt %}{% if m.role == 'assistant' %}"
        "{% if m.thinking and (is_last or (m.tool_calls and not replies | list)) %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>assistant"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{{ ' to=functions.' + f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}{% endif %}"
        "{% elif m.role == 'tool' %}"
        "{{ raise_exception('No call.') if not messages[:loop.index0] | selectattr('tool_calls') | list }}"
        "<|start|>functions.{{ m.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{{ '<|start|>assistant' if add_generation_prompt }}",
        "<|return|> <|start|> <|end|> <|channel|> <|message|> <|call|>",
        "",
        (
            HARMONY_CALL % "bolt",
            "<|channel|>final<|message|>17<|end|>",
            "<|channel|>analysis<|message|>look<|end|><|start|>assistant" + HARMONY_CALL % "nut",
            "<|channel|>analysis<|message|>say<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
        ),
        several_calls=False,
    ),
    # Nothing closes a turn but the token that opens the next, and earlier thinking leaves its tags behind.
    "glm": Habits(
        f"{LAST_QUESTION}<|system|>{TOOLS}{{% for m in messages %}}{{% if m.role == 'assistant' %}}"
        "<|assistant|><think>{{ m.reasoning_content if loop.index0 > last.question }}</think>{{ m.content }}"
        f"{EACH_CALL}<tool_call>{{{{ f.name }}}}{EACH_ARGUMENT}<arg_key>{{{{ key }}}}</arg_key>"
        "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}</tool_call>{% endfor %}"
        "{% elif m.role == 'tool' %}{{ '<|observation|>' if loop.previtem.role != 'tool' }}"
        "<tool_response>{{ m.content }}</tool_response>{% else %}<|{{ m.role }}|>{{ m.content }}{% endif %}{% endfor %}"
        "{{ '<|assistant|><think>' if add_generation_prompt }}",
        "<|endoftext|> <|system|> <|user|> <|assistant|> <|observation|>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        (GLM_CALL % "bolt", "17<|user|>", "look</think>" + GLM_CALL % "nut", "say</think>4<|user|>"),
    ),
}
