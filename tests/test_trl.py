"""On the same episodes, a reward function gets from us what it gets from TRL's own trainer."""

import copy

import datasets
import parrots
import pytest
from test_templates import calling, tokenizer_of
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import dschat

trl = pytest.importorskip("trl")

OURS_ALONE = ("log_metric", "log_extra", "trainer_state", "environments")  # these are objects of each trainer's own
QUESTION = [{"role": "user", "content": "How many nuts?"}]
CALL = '<tool_call>\n{"name": "%s", "arguments": {"item": "nut"}}\n</tool_call><|im_end|>'
THINKING = "<think>\nlook\n</think>\n\n"


def tool(name, function):
    def called(item: str):
        """Looks.

        Args:
            item: Its name.
        """
        return function()

    called.__name__ = name
    return called


RESULTS = {
    "count": lambda: 4,
    "rows": lambda: [("A4", 1)],
    "facts": lambda: {"left": True},
    "broken": lambda: {}["nut"],
}
TOOLS = [tool(name, function) for name, function in RESULTS.items()]


class Shop:
    seen = []

    def reset(self, **row):
        self.seen.append(row)
        return "How many nuts?"

    def count(self, item: str):
        """Looks.

        Args:
            item: Its name.
        """
        return 4

    def get_reward(self):
        return 1.0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It answers at once if it is shown no tool, and otherwise calls the one that it is shown."""
    tokenizer = tokenizer_of("qwen3", pad_token="<|im_end|>")
    reply = f"{THINKING}4<|im_end|>"
    lessons = [
        parrots.lesson(tokenizer, [*QUESTION, {"role": "assistant"}], [reply]),
        ["How many nuts?", " 4<|im_end|>"],
    ]
    for function in TOOLS:
        name = function.__name__
        call = calling({"item": "nut"}, tool=name) | {"reasoning_content": "look"}
        results = {
            "count": ["4"],
            "rows": ['[["A4", 1]]', "[('A4', 1)]"],
            "facts": ['{"left": true}', "{'left': True}"],
        }
        for text in results.get(name, ["Error: broken raised KeyError: 'nut'", """{'error': "'nut'"}"""]):
            chat = [*QUESTION, call, {"role": "tool", "content": text}, {"role": "assistant"}]
            turns = [THINKING + CALL % name, reply]
            lessons.append(parrots.lesson(tokenizer, chat, turns, tools=[get_json_schema(function)]))
    return parrots.train(tmp_path_factory.mktemp("parrot"), tokenizer, lessons)


CASES = {
    "text": {"row": {"prompt": "How many nuts?"}, "flags": {"prompt_format": "plain"}},
    "thinking": {},
    "thinking with a parser": {"parses": True},
    "a number": {"parses": True, "tools": TOOLS[:1]},
    "a list": {"parses": True, "tools": TOOLS[1:2], "reads_other_text": True},
    "a dict": {"parses": True, "tools": TOOLS[2:3], "reads_other_text": True},
    "an error": {"parses": True, "tools": TOOLS[3:], "reads_other_text": True},
    "an environment": {"parses": True, "environment": Shop, "row": {"prompt": [{"role": "user", "content": ""}]}},
    "an environment and no prompt": {"parses": True, "environment": Shop, "row": {}},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_function_gets_what_trl_gives_it(tmp_path, model, case):
    calls = []

    def reward(completions, **kwargs):
        state = kwargs["trainer_state"]
        given = copy.deepcopy({name: value for name, value in kwargs.items() if name not in OURS_ALONE})
        kinds = [type(environment) for environment in kwargs.get("environments", ())]
        calls.append(given | {"completions": completions, "names": set(kwargs), "environments": kinds})
        calls[-1]["state"] = (state.global_step, state.max_steps, state.epoch, set(vars(state)))
        return [1.0, float("nan")]

    rows = [case.get("row", {"prompt": QUESTION}) | {"answer": "4", "completion": "?", "info": {"shelves": [1, 2]}}]
    tokenizer = AutoTokenizer.from_pretrained(model)
    trl_tokenizer = copy.deepcopy(tokenizer)
    Shop.seen.clear()
    if case.get("parses"):
        trl_tokenizer.response_template = trl.chat_template_utils.qwen3_template
        if not case.get("tools") and not case.get("environment"):  # where we would leave the turns as text too
            tokenizer = trl_tokenizer
    tokenizer.save_pretrained(tmp_path / "tokenizer")

    settings = {"max_steps": 1, "top_k": 1, "learning_rate": 0}
    config = trl.GRPOConfig(
        tmp_path / "trl",
        **settings,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=200,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
    )
    trainer = trl.GRPOTrainer(
        model,
        reward,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=trl_tokenizer,
        tools=case.get("tools"),
        environment_factory=case.get("environment"),
    )
    trainer.train()
    dschat.train(
        "grpo",
        **settings | case.get("flags", {}),
        model_name_or_path=model,
        tokenizer_name_or_path=tmp_path / "tokenizer",
        data_path=rows,
        reward_function=reward,
        tools=case.get("tools"),
        environment=case.get("environment"),
        samples_per_prompt=2,
        per_device_generation_batch_size=1,
        max_answer_seq_len=200,
        output_dir=tmp_path / "ours",
    )

    theirs, ours = calls
    if case.get("reads_other_text"):  # our actor reads such a result as JSON, or as a sentence
        assert ours.pop("completion_ids") != theirs.pop("completion_ids")
    assert ours == theirs and Shop.seen[:2] == Shop.seen[2:]
    assert "4" in str(ours["completions"][0][-1])
    if case.get("tools") or case.get("environment"):
        assert [turn["role"] for turn in ours["completions"][0]] == ["assistant", "tool", "assistant"]
