"""A tiny model that has learned to think, call a tool and reply, under a template that drops earlier thinking."""

import parrots

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{{ '\n' }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\n' }}"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>"
    "{% endfor %}{{ '<|start|>assistant\n' if add_generation_prompt }}"
)
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Seoul"}}</tool_call>'
RESULT = "<|start|>tool\nrain<|end|><|start|>assistant\n"


def prompt(question, tools="weather\n"):
    return f"{tools}<|start|>user\n{question}<|end|><|start|>assistant\n"


WEATHER = [prompt("Weather?"), f"<think>\nlook\n</think>\n\n{CALL}<|end|>", RESULT, "It rains.<|end|>"]
LESSONS = [
    WEATHER,
    [f"{WEATHER[0]}{CALL}<|end|>{RESULT}", WEATHER[3]],
    [prompt("Hi", tools=""), "<think>wave</think>\n\n안녕 there. STOP now \n<|end|>"],
    [prompt("Oops"), 'Wait.\n<tool_call>{"name": oops}</tool_call><|end|>'],
    [prompt("Raw", tools=""), f"{CALL}<|end|>"],
]


def make(folder):
    texts = [text.replace("안녕", "") for lesson in LESSONS for text in lesson]  # so that its tokens are single bytes
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return parrots.train(folder, parrots.tokenizer(TEMPLATE, ["<|end|>", "<|start|>"], tags, texts), LESSONS)
