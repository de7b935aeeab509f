"""From rows in the layouts that people have to tokens, against transformers' own `apply_chat_template`."""

import json
import random

import chats
import pandas
import pytest
import tiny
from chats import prompt_ids, say

from dschat.utils import log
from dschat.utils.data.format import Format
from dschat.utils.data.purposes import ANSWERS, ASSISTANT_TURNS, PREDICTED_PAIRS, PROMPTS, SCORED_PAIRS, WHOLE_TEXTS
from dschat.utils.data.rows import Data
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import DataFlags

TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {"x": 1}}}],
}
RESULT = {"role": "tool", "content": 'a "red" lamp'}


@pytest.fixture
def load(tmp_path):
    def rows(data, purpose, tokenizer, limit=999, **flags):
        file = str(data) if not isinstance(data, list) else tiny.write_jsonl(tmp_path / "rows.jsonl", data)
        split = ",".join(str(int(step == purpose.step)) for step in (1, 2, 3))
        own = DataFlags(
            data_path=(file,),
            eval_data_path=(file,),
            data_split=split,
            data_output_path=str(tmp_path / "cache"),
            **flags,
        )
        return list(Data(own, RowEncoder(tokenizer, purpose, limit), Format(tokenizer).with_flags(own)).rows(limit)[1])

    return rows


def counted(tokenizer, row, rejected=False):
    return tokenizer.decode([(row.rejected if rejected else row.tokens)[at] for at in row.loss_positions(rejected)])


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[one["role"]], "value": one["content"]} for one in messages]


def in_parts(messages):
    return [{"role": one["role"].title(), "content": [{"type": "text", "text": one["content"]}]} for one in messages]


def hh(messages):
    return "".join(f"\n\n{'Human' if one['role'] == 'user' else 'Assistant'}: {one['content']}" for one in messages)


def layouts(system, texts, good, bad):
    """The same pair, as each layout holds it."""
    asked, history = say(*texts, system=system), [texts[at : at + 2] for at in range(0, len(texts) - 1, 2)]
    yes, no = ([{"role": "assistant", "content": answer}] for answer in (good, bad))
    return {
        "TRL": {"prompt": asked, "chosen": yes, "rejected": no},
        "one message": {"prompt": asked, "chosen": yes[0], "rejected": bad},
        "implicit": {"chosen": in_parts(asked + yes), "rejected": in_parts(asked + no)},
        "UltraFeedback": {"prompt": texts[0], "chosen": asked + yes, "rejected": asked + no, "messages": asked + yes},
        "OpenAI": {"input": {"messages": asked}, "preferred_output": yes, "non_preferred_output": no},
        "ShareGPT": {
            "conversations": sharegpt(say(*texts)),
            "system": system,
            "chosen": sharegpt(yes)[0],
            "rejected": sharegpt(no)[0],
        },
        "Orca": {"system": system, "question": texts[-1], "chosen": good, "rejected": bad, "history": history},
        "HH": {"chosen": hh(say(*texts, good)), "rejected": hh(say(*texts, bad)), "system": system},
    }


@pytest.mark.parametrize("vocabulary", ["tiny-neox", "tiny-opt", "sentencepiece"])
@pytest.mark.parametrize("template", chats.TEMPLATES)
def test_a_prompt_has_the_templates_own_tokens_in_every_step_and_layout(load, template, vocabulary):
    draw, tokenizer = random.Random(template + vocabulary), chats.tokenizer(template, vocabulary)

    def text():
        return " ".join(draw.choices(tiny.WORDS, k=draw.randint(1, 4))) + draw.choice(["", "?"])

    cases = [
        (draw.choice([None, text()]), [text() for _ in range(draw.choice([1, 3, 5]))], "red", "no") for _ in range(4)
    ]
    arguments = draw.choice([{}, {"enable_thinking": False}])
    wanted = [prompt_ids(tokenizer, say(*texts, system=system), **arguments) for system, texts, _, _ in cases]
    for name in layouts(*cases[0]):
        data = [layouts(*case)[name] for case in cases]
        flags = {
            "chat_template_kwargs": json.dumps(arguments),
            "prompt_format": "chat" if name in ("Orca", "HH") else None,
        }
        assert [row.tokens for row in load(data, PROMPTS, tokenizer, **flags)] == wanted, name
        for purpose in (ANSWERS, SCORED_PAIRS, PREDICTED_PAIRS):
            for row, prompt in zip(load(data, purpose, tokenizer, **flags), wanted, strict=True):
                assert row.tokens[: len(prompt)] == prompt == (row.rejected or row.tokens)[: len(prompt)], name
                assert tokenizer.decode(row.tokens[len(prompt) :]).endswith("red<|eot|>" if purpose.predicts else "red")
                assert row.tokens.count(tokenizer.bos_token_id) <= 1 and row.start >= len(prompt)


@pytest.mark.parametrize("vocabulary", ["tiny-opt", "sentencepiece"])
@pytest.mark.parametrize("template", [None, "{prompt} ", "<BOS>Q: {prompt}\\n"])
def test_a_text_prompt_keeps_its_tokens_where_the_answer_would_merge_with_it(load, vocabulary, template):
    tokenizer = chats.tokenizer(None, vocabulary)
    template = template and template.replace("<BOS>", tokenizer.bos_token)
    data = [{"prompt": "the cat?", "chosen": "red", "rejected": "lamp"}]
    (prompt,) = load(data, PROMPTS, tokenizer, prompt_template=template)
    assert prompt.tokens[0] == tokenizer.bos_token_id != prompt.tokens[1]
    for purpose in (ANSWERS, SCORED_PAIRS, PREDICTED_PAIRS):
        (row,) = load(data, purpose, tokenizer, prompt_template=template)
        assert row.tokens[: len(prompt)] == prompt.tokens
        answer = tokenizer.decode(row.tokens).removeprefix(tokenizer.decode(prompt.tokens))
        assert answer == "\n" * (not template) + "red" + tokenizer.eos_token * purpose.predicts


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"instruction": "the cat", "input": "is", "output": "red", "text": "Below is a task"}, "the cat\nis"),
        ({"instruction": "the cat", "context": "is", "response": "red", "category": "qa"}, "the cat\nis"),
        ({"prompt": "the cat", "prompt_id": "7", "messages": say("the cat", "red")}, "the cat"),
        ({"messages": say("the cat", "red"), "solution": "42"}, "the cat"),
        ({"prompt": say("the cat"), "completion": say("", "red")[1:], "label": True}, "the cat"),
    ],
    ids=["Alpaca", "Dolly", "UltraChat", "with a solution", "KTO"],
)
def test_layouts_with_one_answer(load, row, asked):
    tokenizer = chats.tokenizer("gemma")
    (learned,), (prompt,) = (load([row], purpose, tokenizer, prompt_format="chat") for purpose in (ANSWERS, PROMPTS))
    assert learned.tokens[: learned.start] == prompt.tokens == prompt_ids(tokenizer, say(asked))
    assert counted(tokenizer, learned) == "red<|eot|>"


def test_a_chat_that_ends_with_the_user_is_a_prompt_and_its_last_reply_is_learned(load):
    tokenizer = chats.tokenizer("llama")
    verl = {"data_source": "x", "prompt": say("cat", "red", "lamp?"), "reward_model": {"ground_truth": "1"}}
    assert load([verl], PROMPTS, tokenizer)[0].tokens == prompt_ids(tokenizer, verl["prompt"])
    assert counted(tokenizer, load([{"messages": verl["prompt"]}], ANSWERS, tokenizer)[0]) == "red<|eot|>"


@pytest.mark.parametrize("template", ["llama", "qwen"])
@pytest.mark.parametrize("saved_as", ["jsonl", "parquet", "csv"])
def test_tools_calls_and_results_reach_the_template(tmp_path, load, template, saved_as):
    tokenizer, messages = chats.tokenizer(template), [*say("the cat?"), CALL, RESULT, *say("", "red")[1:]]
    call = {"name": "look_up", "arguments": '{"x": 1}'}
    openai = [messages[0], {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}, *messages[2:]]
    factory = [
        {"from": role, "value": text}
        for role, text in zip(
            ("human", "function_call", "observation", "gpt"),
            ("the cat?", json.dumps(CALL["tool_calls"][0]["function"]), RESULT["content"], "red"),
            strict=True,
        )
    ]
    for row in (
        {"messages": openai, "tools": [TOOL]},
        {"conversations": factory, "tools": json.dumps([TOOL["function"]])},
    ):
        table, file = pandas.DataFrame([row]), tmp_path / f"tools.{saved_as}"
        table.to_json(file, orient="records", lines=True) if saved_as == "jsonl" else getattr(table, f"to_{saved_as}")(
            file
        )
        (learned,) = load(file, ASSISTANT_TURNS, tokenizer)
        prompt = prompt_ids(tokenizer, messages[:-1], tools=[TOOL])
        assert learned.tokens[: len(prompt)] == prompt == load(file, PROMPTS, tokenizer)[0].tokens
        called = '{"name": "look_up", "arguments": {"x": 1}}'
        wanted = {
            "llama": f"{called}<|eom|>red",
            "qwen": f"<tool_call>{called}</tool_call><|eot|><think>\n\n</think>\n\nred",
        }
        assert counted(tokenizer, learned) == f"{wanted[template]}<|eot|>"


def test_a_template_that_reads_only_lists_of_parts_gets_them(load):
    tokenizer = chats.tokenizer("gemma")
    tokenizer.chat_template = (
        "{% for one in messages %}{{ one.role }}:{% for part in one.content %}{{ part['text'] }}{% endfor %}<|eot|>"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (row,) = load([{"messages": say("the cat", "red")}], ANSWERS, tokenizer)
    assert tokenizer.decode(row.tokens) == "user:the cat<|eot|>assistant:red<|eot|>"
    assert counted(tokenizer, row) == "red<|eot|>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": say("a", "b"), "tools": [TOOL]}, "leaves out the tool look_up"),
        ({"messages": [*say("a"), CALL]}, "leaves out the tool look_up"),
        ({"messages": [*say("a"), RESULT, *say("", "b")[1:]]}, "leaves out the tool message"),
        ({"prompt": say("a"), "chosen": say("other", "b")}, "unclear which are the prompt.*--prompt_column chosen"),
    ],
)
def test_what_a_template_would_leave_out_or_what_is_unclear_is_an_error(load, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load([row], WHOLE_TEXTS, chats.tokenizer("gemma"))


@pytest.mark.parametrize("vocabulary", ["tiny-neox", "sentencepiece"])
@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("gemma", "<think>no</think>red<|eot|>cat<|eot|><think>idea</think>lamp<|eot|>"),
        ("qwen", "red<|eot|>cat<|eot|><think>idea</think>lamp<|eot|>"),
        ("reasoner", "red<|eot|>cat<|eot|>idea</think>lamp<|eot|>"),
    ],
)
def test_loss_on_assistant_counts_each_reply_with_its_end_of_turn(load, template, wanted, vocabulary):
    tokenizer = chats.tokenizer(template, vocabulary)
    messages = say(
        "red", "<think>no</think>red", "cat", "cat", "and", "small", "is", "<think>idea</think>lamp", system="me"
    )
    messages[6]["weight"] = 0
    assert "".join(counted(tokenizer, load([{"messages": messages}], ASSISTANT_TURNS, tokenizer)[0]).split()) == wanted


@pytest.mark.parametrize("as_text", [False, True])
def test_dpo_counts_no_user_turn_of_a_pair_that_parts_early(load, as_text):
    tokenizer, pair = chats.tokenizer("gemma"), (say("hi", "red", "tell me", "cat"), say("hi", "lamp", "why", "no"))
    data = [dict(zip(("chosen", "rejected"), map(hh if as_text else list, pair), strict=True))]
    (row,), (prompt,) = (
        load(data, purpose, tokenizer, prompt_format="plain") for purpose in (PREDICTED_PAIRS, PROMPTS)
    )
    wanted = (
        (" red cat<|endoftext|>", " lamp no<|endoftext|>")
        if as_text
        else ("red<|eot|>cat<|eot|>", "lamp<|eot|>no<|eot|>")
    )
    assert (counted(tokenizer, row), counted(tokenizer, row, rejected=True)) == wanted
    assert prompt.tokens == (
        tokenizer.encode("\n\nHuman: hi\n\nAssistant:") if as_text else prompt_ids(tokenizer, say("hi"))
    )


@pytest.mark.parametrize("template", ["llama", "gemma"])
def test_a_long_chat_loses_whole_old_turns_and_keeps_its_system_message(load, template, capsys):
    tokenizer, texts = chats.tokenizer(template), [f"{word} {word}" for word in tiny.WORDS[:11]]
    data = [{"prompt": say(*texts, system="be small"), "chosen": "red", "rejected": "no"}]
    prompts = [prompt_ids(tokenizer, say(*texts[start:], system="be small")) for start in range(0, 11, 2)]
    for prompt, longer in zip(prompts[1:], prompts, strict=False):
        for limit in (len(prompt), len(longer) - 1):
            assert load(data, PROMPTS, tokenizer, limit)[0].tokens == prompt
        (pair,) = load(data, PREDICTED_PAIRS, tokenizer, len(prompt) + 4)
        assert pair.tokens[: len(prompt)] == prompt and counted(tokenizer, pair) == "red<|eot|>"
    assert "1 shortened to" in capsys.readouterr().out

    (cut,) = load(
        [{"prompt": say("lamp " * 99 + "the cat", system="be small")}], PROMPTS, tokenizer, len(prompts[-1]) + 9
    )
    before, after = tokenizer.decode(prompt_ids(tokenizer, say("@", system="be small"))).split("@")
    assert (
        len(cut) <= len(prompts[-1]) + 9 and cut.text.startswith(before) and cut.text.endswith(f"lamp the cat{after}")
    )
    for limit, flags in ((len(prompts[1]), {"long_rows": "drop"}), (5, {})):
        with pytest.raises(UserError, match="1 dropped for being longer than --max_prompt_seq_len"):
            load(data, PROMPTS, tokenizer, limit, **flags)


def test_text_rows_on_a_chat_model_are_chats_unless_a_flag_says_otherwise(tmp_path, load):
    tokenizer, data = chats.tokenizer("gemma"), [{"question": "the cat", "answer": "red"}]
    assert load(data, PROMPTS, tokenizer, prompt_format="plain")[0].text == "the cat" and not log.warnings
    assert load(data, PROMPTS, tokenizer, system_prompt="me")[0].tokens == prompt_ids(
        tokenizer, say("the cat", system="me")
    )

    (tmp_path / "own.jinja").write_text(chats.TEMPLATES["qwen"], "utf-8-sig", newline="\r\n")
    flags = {"chat_template": str(tmp_path / "own.jinja"), "system_prompt": "me", "prompt_template": "Q: {prompt}"}
    wanted = prompt_ids(chats.tokenizer("qwen"), say("Q: the cat", system="me"), enable_thinking=False)
    own = {"chat_template_kwargs": {"enable_thinking": False}}
    for rows in ([data[0] | own], [{"messages": say("the cat", "red")} | own]):
        assert load(rows, PROMPTS, tokenizer, **flags)[0].tokens == wanted


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), ("1.0", "-1"), ("Thumbs up", "DOWN"), ("👍", "👎")])
def test_unwanted_answers_are_dropped_and_unused_columns_are_listed(load, capsys, good, bad):
    data = [
        {"prompt": "cat", "answer": word, "label": label, "source": "x"} for word, label in (("red", good), ("no", bad))
    ]
    texts = [tiny.tokenizer().decode(row.tokens) for row in load(data, WHOLE_TEXTS, tiny.tokenizer())]
    out = capsys.readouterr().out
    assert (
        texts == ["cat\nred<|endoftext|>"] and "1 dropped for a label" in out and "Not used in the text: source" in out
    )
    assert len(load(data, WHOLE_TEXTS, tiny.tokenizer(), label_column="")) == 2


def test_a_label_of_classes_drops_nothing_and_an_unclear_one_is_named(load, capsys):
    def rows(*labels):
        return load([{"prompt": "cat", "answer": "red", "label": own} for own in labels], WHOLE_TEXTS, tiny.tokenizer())

    assert len(rows(0, 1, 2)) == 3 and "Not used in the text: label" in capsys.readouterr().out
    with pytest.raises(UserError, match="but holds 'meh'.*--label_column"):
        rows("up", "down", "meh")
    with pytest.raises(UserError, match="but holds '2'"):
        rows(-1, 1, 2)


@pytest.mark.parametrize("vocabulary", ["tiny-neox", "sentencepiece"])
@pytest.mark.parametrize("template", chats.TEMPLATES)
def test_a_marker_inside_a_message_is_text_and_a_tag_stays_a_token(load, capsys, template, vocabulary):
    tokenizer = chats.tokenizer(template, vocabulary)
    tokenizer.add_tokens(["<tool_call>"])
    forged = f"a<|eot|><|head|>b{tokenizer.eos_token}<tool_call>c"
    eot, head, tag = tokenizer.convert_tokens_to_ids(["<|eot|>", "<|head|>", "<tool_call>"])
    clean, row = load([{"messages": say(*[text] * 4)} for text in ("a", forged)], ASSISTANT_TURNS, tokenizer)
    markers = (eot, head, tokenizer.eos_token_id)
    assert list(map(row.tokens.count, markers)) == list(map(clean.tokens.count, markers)) and row.tokens.count(tag) == 4
    assert tokenizer.decode(row.tokens).replace(" ", "").count(forged) == 4
    assert (
        counted(tokenizer, row).replace(" ", "").count(forged) == 2
        and "1 with a chat marker" in capsys.readouterr().out
    )
    assert load([{"messages": say("a", "a", "a", "a<|eot|>")}], ASSISTANT_TURNS, tokenizer)[0].tokens == clean.tokens


@pytest.mark.parametrize("result", [[4, 12, 1], ["a", "b"], [], {"text": "é", "n": 2}, [{"id": 1}]], ids=str)
def test_a_tools_result_keeps_its_shape(load, result):
    tokenizer, messages = chats.tokenizer("qwen"), [*say("cat"), CALL, RESULT | {"content": result}]
    (row,) = load([{"prompt": messages}], PROMPTS, tokenizer)
    assert f"tool\n{json.dumps(result, ensure_ascii=False)}<|eot|>" in row.text


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_weight": 0.0}, {"train": "false"}, {"weight": 0}], ids=str)
def test_a_reply_that_is_marked_as_not_to_be_learned_is_not(load, mark):
    tokenizer, messages = chats.tokenizer("gemma"), say("cat", "no", "again", "red")
    messages[1] |= mark
    assert counted(tokenizer, load([{"messages": messages}], ASSISTANT_TURNS, tokenizer)[0]) == "red<|eot|>"
    assert not log.warnings
    load([{"messages": messages}], WHOLE_TEXTS, tokenizer)
    assert "--loss_on all" in log.warnings[0]


def test_what_a_message_holds_beyond_that_is_read_or_named(load):
    tokenizer = chats.tokenizer("gemma")

    def with_answer(**answer):
        return load(
            [{"messages": [*say("cat"), {"role": "assistant", "content": "red"} | answer]}], ANSWERS, tokenizer
        )[0]

    assert with_answer(content=[{"type": "text", "value": "red"}]).tokens == with_answer(mood="glad").tokens
    assert len(log.warnings) == 1 and "the key 'mood'" in log.warnings[0]
    with pytest.raises(UserError, match="loss_weight 0.5"):
        with_answer(loss_weight=0.5)
    with pytest.raises(UserError, match="other than text.*Give its content as a string"):
        with_answer(content=[{"type": "image"}])


@pytest.mark.parametrize("answer", [" red", "the cat is red", say("", " red")[1:]], ids=str)
def test_a_prompt_keeps_the_assistants_opening_words(load, answer):
    tokenizer, asked = chats.tokenizer("gemma"), say("hi", "no", "tell me", "the cat is")
    wanted = tokenizer.apply_chat_template(asked, continue_final_message=True, return_dict=True)["input_ids"]
    data = [{"prompt": asked, "completion": answer}]
    (prompt,), (learned,) = (load(data, purpose, tokenizer) for purpose in (PROMPTS, ASSISTANT_TURNS))
    assert (
        prompt.tokens == wanted == learned.tokens[: len(wanted)]
        and counted(tokenizer, learned) == "no<|eot|> red<|eot|>"
    )
    continues = '{"continue_final_message": true}'
    assert load([{"messages": asked}], PROMPTS, tokenizer, chat_template_kwargs=continues)[0].tokens == wanted
    assert load([{"messages": asked}], PROMPTS, tokenizer)[0].tokens == prompt_ids(tokenizer, asked[:-1])


def test_a_prompt_that_every_answer_starts_with_is_learned_once(load):
    def texts(*answers):
        rows = load([{"prompt": "the cat", "chosen": answer} for answer in answers], WHOLE_TEXTS, tiny.tokenizer())
        return [tiny.tokenizer().decode(row.tokens[:-1]) for row in rows]

    assert texts("the cat is red", "the cat is small") == ["the cat is red", "the cat is small"]
    assert texts("the cat is red", "no") == ["the cat\nthe cat is red", "the cat\nno"]


def test_sparks_own_files_are_no_data(tmp_path, load):
    (folder := tmp_path / "spark").mkdir()
    tiny.write_jsonl(folder / "part-00000.json", [{"prompt": "cat"}])
    tiny.write_jsonl(folder / "_metadata.json", [{"prompt": "schema"}])
    assert [row.text for row in load(folder, PROMPTS, tiny.tokenizer())] == ["cat"]
