"""Under each family's habits: which tokens SFT trains, where a turn ends, and how its calls are read."""

import json
import random

import parrots
import pytest
import tiny
from call_templates import HABITS, chatml
from transformers.utils import get_json_schema

from dschat.utils import log
from dschat.utils.data.conversation import Conversation
from dschat.utils.data.format import Format
from dschat.utils.data.purposes import ASSISTANT_TURNS
from dschat.utils.data.responses import choose_reader
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.data.tool_turns import ToolTurns
from dschat.utils.errors import UserError

SHOP = '''
def stock(item: str) -> int:
    """Counts an item.

    Args:
        item: Its name.
    """
    return {"bolt": 17, "nut": 4}[item]

def right(completions, answers):
    return [turns[-1]["content"] == text[-1] == "4" for turns, text in zip(completions, answers)]
'''
exec(SHOP, shop := {})
TOOLS = [get_json_schema(shop["stock"])]


def thinking(text, name):
    return {"thinking" if name == "gpt-oss" else "reasoning_content": text}


def calling(*arguments, tool="stock"):
    functions = [{"name": tool, "arguments": values} for values in arguments]
    calls = [{"type": "function", "id": f"call{n:05}", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text, number=0):
    return {"role": "tool", "name": "stock", "tool_call_id": f"call{number:05}", "content": text}


def episode(name, item, count):
    thinks = "look" in HABITS[name].turns[2]
    call = calling({"item": item}) | (thinking("look", name) if thinks else {})
    reply = {"role": "assistant", "content": count} | (thinking("say", name) if thinks else {})
    return [{"role": "user", "content": f"How many {item}s?"}, call, result(count), reply]


def tokenizer_of(name, template=None, **options):
    habits = HABITS[name]
    texts = [*habits.turns, json.dumps(TOOLS)]
    return parrots.tokenizer(template or habits.template, habits.special.split(), habits.tags.split(), texts, **options)


def format_of(tokenizer, tools=TOOLS):
    return Format(tokenizer, stop_ids=(tokenizer.eos_token_id,), tools=tools)


def trained_texts(tokenizer, messages):
    """The runs of tokens that carry loss, and all the tokens."""
    chat = Conversation(messages[:-1], (messages,), tools=TOOLS)
    (row,) = RowEncoder(tokenizer, ASSISTANT_TURNS, 4096).encode([format_of(tokenizer, None).render(chat, 1)])
    counted = set(row.loss_positions())
    texts = [tokenizer.decode([token]) if place in counted else "\0" for place, token in enumerate(row.tokens)]
    return [text for text in "".join(texts).split("\0") if text], row.tokens


@pytest.mark.parametrize("name", HABITS)
def test_sft_trains_each_turn_from_its_cue_through_its_closing_and_nothing_else(name):
    tokenizer = tokenizer_of(name)
    chat = [*episode(name, "bolt", "17"), *episode(name, "nut", "4")]
    assert trained_texts(tokenizer, chat)[0] == list(HABITS[name].turns)
    assert trained_texts(tokenizer, chat[:-2])[0] == list(HABITS[name].turns[:3])  # a call may be the answer
    chat[1] = chat[1] | {"weight": 0}
    assert trained_texts(tokenizer, chat)[0] == list(HABITS[name].turns[1:])


@pytest.mark.parametrize("name", HABITS)
def test_a_model_that_has_learned_an_episode_completes_it_on_the_tokens_that_sft_trains(tmp_path, name):
    tokenizer = tokenizer_of(name)
    chat = episode(name, "nut", "4")
    lesson = parrots.lesson(tokenizer, chat, HABITS[name].turns[2:], tools=TOOLS)
    (tmp_path / "shop.py").write_text(
        SHOP + "\ndef ids(completion_ids, log_extra):\n    log_extra('ids', completion_ids)\n    return [0]"
    )
    tiny.run(
        "eval",
        model_name_or_path=parrots.train(tmp_path / "model", tokenizer, [lesson]),
        eval_data_path=tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": chat[:1]}]),
        tools=f"{tmp_path}/shop.py:stock",
        reward_function=[f"{tmp_path}/shop.py:right", f"{tmp_path}/shop.py:ids"],
        greedy=True,
        output_dir=tmp_path,
    )
    (answer,) = tiny.read_jsonl(tmp_path / "answers.jsonl")
    assert answer["score"] == 1 and answer["ending"] == "stop" and not log.warnings
    for turn in chat[1:]:
        turn.pop("tool_call_id", None)
        for call in turn.get("tool_calls", ()):
            del call["id"]
    assert answer["messages"] == chat[1:]
    sampled = tokenizer.encode(answer["prompt"]) + answer["details"]["ids/ids"]
    assert sampled == trained_texts(tokenizer, episode(name, "nut", "4"))[1]


def random_value(draw, kind):
    def text():
        return " ".join(draw.choices(["é", '"', "a\nb", "12", "{x}", "[1]", "true", "\\", "<b>", "k: v,"], k=2))

    values = {"integer": draw.randint(-9, 9), "number": draw.random(), "boolean": draw.random() < 0.5}
    return (values | {"string": text(), "array": [text(), 1], "object": {"key": text(), "in": [2.5]}})[kind]


@pytest.mark.parametrize("name", HABITS)
def test_any_calls_are_read_back_as_the_template_has_written_them(name):
    kinds = ["string", "integer", "number", "boolean", "array", "object"]
    parameters = {"type": "object", "properties": {kind: {"type": kind} for kind in kinds}}
    tokenizer = tokenizer_of(name)
    format = format_of(tokenizer, [{"type": "function", "function": {"name": "any_tool", "parameters": parameters}}])
    reader = choose_reader(format, "llama")
    draw = random.Random(0)
    for _ in range(20):
        count = draw.randint(1, 3) if HABITS[name].several_calls else 1
        arguments = [{kind: random_value(draw, kind) for kind in draw.sample(kinds, 3)} for _ in range(count)]
        chat = [{"role": "user", "content": "?"}, calling(*arguments, tool="any_tool")]
        answered = format.turns.answered(chat, Conversation(chat))
        turn = [*tokenizer.encode(answered.text.removeprefix(answered.context)), answered.closing]
        assert [token in format.all_stop_ids for token in turn] == [False] * (len(turn) - 1) + [True]
        reply, calls = reader.read(tokenizer.encode(answered.context), turn)
        assert [call.arguments for call in calls] == arguments and reply["content"] == ""


@pytest.mark.parametrize("name", [name for name, habits in HABITS.items() if habits.several_calls])
def test_the_results_of_two_calls_follow_as_the_template_writes_them(name):
    tokenizer = tokenizer_of(name)
    format = format_of(tokenizer)
    chat = [{"role": "user", "content": "?"}, calling({"item": "a"}, {"item": "b"}), result("1"), result("2", 1)]
    call = format.turns.answered(chat[:2], Conversation(chat, tools=TOOLS))
    after = ToolTurns(format).after_turn(["stock"] * 2, ["1", "2"], {}, is_closed=True)
    wanted = tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    assert call.text + tokenizer.decode([call.closing, *after]) == wanted


def test_gpt_oss_may_name_its_tool_after_the_channel():
    tokenizer = tokenizer_of("gpt-oss")
    turn = '<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{"item": "nut"}<|call|>'
    _, (call,) = choose_reader(format_of(tokenizer), "gpt_oss").read([0], tokenizer.encode(turn))
    assert (call.name, call.arguments) == ("stock", {"item": "nut"})


ODD_TEMPLATE = chatml("CALL {{ f.name }} WITH {{ f.arguments | tojson }}", thinks=False)
ODD_CALLS = {"open_pattern": r"\s*<tool_call>\s*CALL (?P<name>\w+) WITH", "close": "</tool_call>", "content": "json"}
ODD_CALLS |= {"repeats": True, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
ODD_FORM = {"start_anchor": "assistant\n", "fields": {"tool_calls": ODD_CALLS, "content": {"close": "<|im_end|>"}}}


def test_the_first_parser_that_reads_the_template_is_taken(tmp_path):
    def name(template, model_type, form=None, file=None):
        tokenizer = tokenizer_of("qwen2.5", template)
        tokenizer.response_template = form
        return choose_reader(format_of(tokenizer), model_type, file).name

    (tmp_path / "form.json").write_text(json.dumps(ODD_FORM), "utf-8-sig")
    assert name(ODD_TEMPLATE, "qwen3", form=ODD_FORM) == "the tokenizer's response_template"
    assert name(ODD_TEMPLATE, "qwen3", file=tmp_path / "form.json").startswith("--response_template")
    assert name(None, "qwen3") == "transformers' parser for qwen3" and not log.warnings
    assert name(HABITS["coder"].template, "qwen3").startswith("dschat's parser for <function=")
    assert name(None, "llama", form=ODD_FORM).startswith("dschat's") and "does not fit" in log.warnings[0]

    with pytest.raises(UserError, match="No parser reads the calls.*CALL dschat_probe WITH.*--response_template FILE"):
        name(ODD_TEMPLATE, "qwen3")
    with pytest.raises(UserError, match="form.json does not read what the chat template writes. It reads a call"):
        name(None, "qwen3", file=tmp_path / "form.json")
    for text, message in (("{", "takes a file of JSON"), ("[1]", "must be a dict"), ("{}", "is empty")):
        (tmp_path / "form.json").write_text(text)
        with pytest.raises(UserError, match=message):
            name(None, "qwen3", file=tmp_path / "form.json")


def test_a_template_that_writes_no_calls_must_say_how_to():
    silent = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
    with pytest.raises(UserError, match="writes no calls"):
        choose_reader(format_of(tokenizer_of("qwen2.5", silent)), "qwen3")
    told = format_of(tokenizer_of("qwen2.5", "Write <tool_call>JSON</tool_call>." + silent))
    assert "<tool_call> tags" in choose_reader(told, "smollm3").name


PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
RESULT_IN_THE_TURN = (
    "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}"
    "{% if not (loop.previtem and loop.previtem.role == m.role) %}<|im_start|>{{ m.role }}\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>Result: "
    "{{ messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join }}{% else %}<|im_end|>\n"
    "{% endfor %}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
)


def test_turns_that_no_token_closes_are_trained_and_a_call_without_one_is_not_sampled():
    tokenizer = tokenizer_of("qwen2.5", RESULT_IN_THE_TURN)
    call = '<tool_call>{"name": "stock", "arguments": {"item": "nut"}}</tool_call>'
    assert trained_texts(tokenizer, episode("qwen2.5", "nut", "4"))[0] == [call, "4<|im_end|>"]
    with pytest.raises(UserError, match="no token that ends a turn with a call"):
        ToolTurns(format_of(tokenizer)).require_a_stop_after_calls()


@pytest.mark.parametrize("template", ["{{ tools | tojson }}" + PLAIN, HABITS["qwen2.5"].template])
def test_a_chat_may_open_with_the_assistant_and_have_its_turns_in_a_row(template):
    roles = ["assistant", "user", "assistant", "assistant", "system", "assistant", "user", "assistant"]
    chat = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    texts, _ = trained_texts(tokenizer_of("qwen2.5", template), chat)
    assert [text.removesuffix("<|im_end|>").strip() for text in texts] == ["0", "2", "3", "5", "7"]
