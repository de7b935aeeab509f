"""Evaluations say what they are over, compare like with like and resume; warnings name causes that can be mended."""

import json
import random
from pathlib import Path

import parrots
import pytest
import tiny
import tool_world
from call_templates import HABITS
from test_templates import tokenizer_of

import dschat
from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.runtime.best import Best
from dschat.utils.runtime.identity import code_digests


@pytest.fixture
def flags(common, actor, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"cat {n}", "n": n} for n in range(10)])
    lengths = {"max_prompt_seq_len": 16, "max_answer_seq_len": 4, "missing_eos_penalty": 0}
    return common | lengths | {"model_name_or_path": actor, "data_path": rows, "eval_data_path": rows}


@pytest.fixture
def grpo(flags, tmp_path):
    return flags | {"per_device_generation_batch_size": 2, "samples_per_prompt": 2, "output_dir": tmp_path / "run"}


def right(answers, n):
    return [number == 0 for number in n]


def tidy(answers, n):
    return [0.2 if number < 5 else None for number in n]


def lengths(answers):
    return list(map(len, answers))


def test_each_reward_has_its_own_pass_rate_and_count(flags, capsys):
    (found,) = dschat.train("eval", **flags, reward_function=[right, tidy], eval_samples=2).metrics
    wanted = {"eval_pass_at_2/right": 0.1, "eval_pass_at_1/tidy": 1, "eval_scored_prompts/tidy": 5}
    assert found.items() >= (wanted | {"eval_scored_prompts": 10}).items() and "eval_pass_at_1" not in found
    assert "tidy, on the 5 of 10 prompts that were scored" in capsys.readouterr().out


def test_partial_credit_is_no_pass(flags):
    (found,) = dschat.train(
        "eval", **flags, reward_function=lambda answers, n: [1 if not k else 0.1 for k in n]
    ).metrics
    assert found["eval_pass_at_1"] == 0.1
    (found,) = dschat.train("eval", **flags, reward_function=lambda answers: [0.1] * len(answers)).metrics
    assert (found["eval_pass_at_1"], found["eval_pass_score"]) == (0, 1)


@pytest.mark.parametrize(
    "statement", ["from .deep.scale import SCALE", "from checks.deep import SCALE", "from flat import SCALE"]
)
def test_an_edit_to_a_file_that_the_reward_imports_is_a_change_of_the_reward(tmp_path, statement):
    files = {
        "checks/__init__.py": "",
        "checks/reward.py": f"import json\n{statement}\n",
        "checks/flat.py": "from checks.deep import scale\nSCALE = scale.SCALE\n",
        "checks/deep/__init__.py": "from .scale import SCALE\n",
        "checks/deep/scale.py": "SCALE = 1\n",
        "checks/unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    digests = []
    for edited in ("checks/__init__.py", "checks/unused.py", "checks/deep/scale.py"):
        (tmp_path / edited).write_text("SCALE = 2\n")
        digests.append(code_digests({"reward_function": [f"{tmp_path}/checks/reward.py:f"]}))
    assert digests[0] == digests[1] != digests[2]


def test_keep_best_says_when_the_starting_model_was_better():
    best = Best("eval_reward", 1)
    best.offer(1, {"start_eval_reward": 2.8})
    best.offer(2, {"eval_reward": 2.7})
    best.warn_if_the_start_was_better()
    best.offer(3, {"eval_reward": 2.9})
    best.warn_if_the_start_was_better()
    assert log.warnings == ["No update evaluated as well as the starting model, which had eval_reward 2.8."]


def test_resuming_from_the_runs_own_settings_reports_only_what_has_changed(tmp_path, grpo, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.py").write_text("def f(answers): return [len(answer) for answer in answers]\n")
    dschat.train("grpo", **grpo | {"data_path": "rows.jsonl"}, reward_function="f.py:f", max_steps=1)
    dschat.train("grpo", config="run/run.yaml", resume=True, max_steps=2)
    assert "Changed after update 1: --max_steps from 1 to 2." in log.warnings


def test_figures_say_how_few_prompts_they_are_over_and_none_is_an_error(flags, capsys):
    def judge(answers, n):
        return [[1, float("nan"), None, 10**400][min(number, 3)] for number in n]

    (found,) = dschat.train("eval", **flags, reward_function=judge).metrics
    assert (found["prompts"], found["eval_scored_prompts"], found["eval_reward"]) == (10, 1, 1)
    assert "On the 1 of 10 prompts that were scored" in capsys.readouterr().out
    assert "Most answers have no score (90%)" in str(found["warnings"])
    with pytest.raises(UserError, match="No answer got a score"):
        dschat.train("eval", **flags, reward_function=lambda answers: [None] * len(answers))


def test_a_users_function_called_judge_keeps_a_detail_called_failures(flags):
    def judge(answers):
        return [{"score": 1, "failures": 2} for _ in answers]

    (found,) = dschat.train("eval", **flags, reward_function=judge).metrics
    assert found["eval_reward/judge/failures"] == 2


def test_eval_and_training_seed_users_functions_alike_and_an_evaluation_changes_no_update(grpo, flags, tmp_path):
    def luck(answers):
        return [random.random() for _ in answers]

    first, last = dschat.train("grpo", **grpo, reward_function=luck, max_steps=2, eval_steps=2).metrics
    (found,) = dschat.train("eval", **flags, reward_function=luck).metrics
    assert first["start_eval_reward"] == last["eval_reward"] == found["eval_reward"]
    plain = dschat.train("grpo", **grpo | {"output_dir": tmp_path / "plain"}, reward_function=luck, max_steps=2)
    assert [row["reward"] for row in plain.metrics] == [first["reward"], last["reward"]]


def test_eval_keeps_its_answers_as_they_come_and_resumes_to_the_same_figures(flags, tmp_path, capsys):
    scored = []

    def reward(answers, n):
        assert len(scored) != 2 or is_mended
        scored.append(n)
        return [{"score": len(text) % 2, "n": number} for text, number in zip(answers, n, strict=True)]

    flags |= {"reward_function": reward, "eval_samples": 2, "rollout_batch_size": 1, "temperature": 0.9}
    is_mended = False
    with pytest.raises(UserError) as failure:
        dschat.train("eval", **flags, output_dir=tmp_path / "cut")
    assert "The first 8 answers are saved. Pass --resume" in failure.value.__notes__[0]
    assert len(tiny.read_jsonl(tmp_path / "cut/answers.jsonl")) == 8 and not (tmp_path / "cut/eval.json").exists()
    with open(tmp_path / "cut/answers.jsonl", "a") as file:
        file.write('{"row": 4, "prom')

    is_mended = True
    with pytest.raises(UserError, match="a change in"):
        dschat.train("eval", **flags | {"temperature": 0.5}, output_dir=tmp_path / "cut", resume=True)
    answers = tmp_path / "cut/answers.jsonl"
    saved = answers.read_bytes()
    first, second, rest = saved.split(b"\n", 2)
    answers.write_bytes(first + b" " * (len(second) + 1) + b"\n" + rest)  # of the same size
    with pytest.raises(UserError, match="has lost some answers"):
        dschat.train("eval", **flags, output_dir=tmp_path / "cut", resume=True)
    answers.write_bytes(saved)
    resumed = dschat.train(
        "eval", reward_function=reward, rollout_batch_size=1, output_dir=tmp_path / "cut", resume=True
    )
    assert [n[0] for n in scored] == [0, 2, 4, 6, 8] and "Resumed after 4 of 10 prompts" in capsys.readouterr().out
    assert resumed.metrics == dschat.train("eval", **flags, output_dir=tmp_path / "whole").metrics
    assert (tmp_path / "cut/answers.jsonl").read_text() == (tmp_path / "whole/answers.jsonl").read_text()


def test_the_best_evaluation_is_judged_on_the_prompts_that_both_have_scored():
    best = Best("reward", 1)
    evaluations = [
        ({0: 1.0}, 0),
        (dict.fromkeys(range(20), 0.5) | {19: -5.0}, 1),  # far more prompts
        ({3: 1.0}, 1),
        (dict.fromkeys(range(19), 0.4), 1),  # its mean is higher only because the hardest prompt is missing
        (dict.fromkeys(range(19), 0.6), 4),
    ]
    for step, (by_prompt, wanted) in enumerate(evaluations):
        best.by_prompt = by_prompt
        best.offer(step, {"reward": sum(by_prompt.values()) / len(by_prompt)})
        best.record = json.loads(json.dumps(best.record))
        assert best.record["step"] == wanted


@pytest.mark.parametrize("command", ["grpo", "sft"])
def test_a_best_update_from_other_held_out_rows_is_kept_aside_and_not_compared(grpo, supervised, tmp_path, command):
    def reward(answers, **columns):
        return [-(columns.get("n") or [0])[0]] * len(answers)

    rows = [{"prompt": "cat", "chosen": " red", "n": 0}]
    held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", rows)
    flags = grpo | {"reward_function": reward} if command == "grpo" else supervised | {"learning_rate": 0}
    flags |= {"eval_data_path": held_out, "eval_steps": 1, "keep_best": True, "output_dir": tmp_path / "run"}
    dschat.train(command, **flags | {"max_steps": 2})
    tiny.write_jsonl(held_out, [{"prompt": "cat", "chosen": " zq#@!", "n": 9}])
    dschat.train(command, **flags | {"max_steps": 4}, resume=True)
    assert tiny.fixture_json(tmp_path / "run/run.json")["best"]["step"] == 3 and "starts anew" in str(log.warnings)
    assert list((tmp_path / "run").glob("earlier-runs/*/checkpoints/step-1/checkpoint.json"))


def parrot(folder, template, replies, **options):
    tokenizer = tokenizer_of("mistral" if "[INST]" in template else "qwen3", template, **options)
    question = [{"role": "user", "content": "How many?"}]
    lessons = [parrots.lesson(tokenizer, [*question, {"role": "assistant"}], [reply]) for reply in replies]
    model = parrots.train(folder / "model", tokenizer, lessons, steps=80)
    return {"model_name_or_path": model, "data_path": [{"problem": "How many?"}] * 4, "max_steps": 3}


def is_17(completions):
    return [turns[-1]["content"].endswith("17") for turns in completions]


def test_cut_answers_are_blamed_for_a_dead_reward_and_nothing_else_is(tmp_path):
    replies = [f"{word} me count them: 17<|im_end|>" for word in "ABC"] + ["<|im_end|>"]
    flags = parrot(tmp_path, HABITS["qwen2.5"].template, replies)
    dschat.train("grpo", **flags, reward_function=is_17, max_answer_seq_len=5)
    cut, *others = [warning for warning in log.warnings if not warning.startswith("One round")]
    assert cut.startswith("Most answers (") and "Raise --max_answer_seq_len" in cut
    assert len(others) == 2 and all("most likely because most answers are cut" in warning for warning in others)
    assert "temperature" not in str(others)


def test_one_reward_of_several_that_is_always_0_is_named_with_the_tag_that_the_template_has_opened(tmp_path):
    def thinks(completions):
        return [turns[0]["content"].startswith("<think>") for turns in completions]

    flags = parrot(tmp_path, HABITS["qwen3.5"].template, [f"hm\n</think>\n\n{n}<|im_end|>" for n in (17, 18)])
    dschat.train("grpo", **flags, reward_function=[is_17, thinks, lambda answers: [1] * len(answers)])
    (warning,) = [warning for warning in log.warnings if "reward" in warning]
    assert warning.startswith("The reward thinks is always 0") and "opens <think> itself" in warning


def test_thinking_between_special_tokens_is_not_glued_to_the_answer(tmp_path):
    given = []

    def reward(completions, answers):
        given.append((completions[0], answers[0]))
        return [0] * len(answers)

    flags = parrot(tmp_path, HABITS["mistral"].template, ["[THINK]Is it 9[/THINK]17</s>"])
    dschat.train("eval", **flags, eval_data_path=flags["data_path"], reward_function=reward, greedy=True)
    assert given == [([{"role": "assistant", "content": "17", "reasoning_content": "Is it 9"}], "17")]


@pytest.mark.parametrize(
    "advice",
    [
        {"kl_ctl": 0.1},
        {"kl_ctl": 0.1, "target_kl": 1},
        {"samples_per_prompt": 4},
        {"whiten_advantages": True},
        {"max_answer_seq_len": 8, "temperature": 1.2, "stop_strings": "cat", "clip_reward_value": 9},
    ],
    ids=str,
)
def test_advice_can_be_followed_on_resuming_even_in_mid_round(grpo, advice):
    def some_flat(answers, n):
        return [number % 2 * len(text) for text, number in zip(answers, n, strict=True)]

    sizes = {"per_device_generation_batch_size": 6, "per_device_training_batch_size": 4}
    dschat.train("grpo", **grpo | sizes, reward_function=some_flat, max_steps=1)
    again = {"reward_function": some_flat, "output_dir": grpo["output_dir"], "save_rollouts": True}
    metrics = dschat.train("grpo", **again | advice, max_steps=4, resume=True).metrics
    assert [row["skipped_updates"] for row in metrics] == [0] * 4 and metrics[-1]["kl_ctl"] >= advice.get(
        "kl_ctl", 0
    ) / 2
    assert (metrics[-1]["kl"] is None) == ("kl_ctl" not in advice)
    rollouts = tiny.read_jsonl(grpo["output_dir"] / "rollouts.jsonl")
    assert len(rollouts) == 6 * advice.get("samples_per_prompt", 2)


def test_a_training_batch_that_was_given_is_refused_with_the_size_that_works(grpo):
    flags = grpo | {"reward_function": lengths, "per_device_training_batch_size": 4, "resume": True}
    dschat.train("grpo", **flags, max_steps=1)
    with pytest.raises(UserError, match="Pass --per_device_training_batch_size 8"):
        dschat.train("grpo", **flags | {"samples_per_prompt": 4}, max_steps=2)
    dschat.train("grpo", **flags | {"samples_per_prompt": 4, "per_device_training_batch_size": 8}, max_steps=2)


def test_a_tool_may_get_a_longer_docstring_on_resuming_but_the_rows_may_not_change(tmp_path):
    flags, _ = tool_world.make(tmp_path, [tool_world.call("add", a=1, b=2)], ["add"])
    template = tool_world.TEMPLATE.replace("tool.function.name", "tool.function.description")
    (tmp_path / "chat.jinja").write_text("add " + template)
    flags |= {"tools": f"{tmp_path}/t.py:add", "reward_function": f"{tmp_path}/t.py:ids", "max_prompt_seq_len": None}
    flags |= {"chat_template": tmp_path / "chat.jinja", "output_dir": tmp_path / "run", "resume": True}
    dschat.train("grpo", **flags | {"max_steps": 1})
    (tmp_path / "t.py").write_text(tool_world.TOOLS.replace("Adds.", "Adds 1 and 2."))
    rows = Path(flags["data_path"]).read_text()
    Path(flags["data_path"]).write_text(rows.replace('"secret": 3', '"secret": 4'))
    with pytest.raises(UserError, match="the data in --data_path"):
        dschat.train("grpo", **flags)
    Path(flags["data_path"]).write_text(rows)
    dschat.train("grpo", **flags)
    assert "Adds 1 and 2." in tiny.read_jsonl(tmp_path / "run/rollouts.jsonl")[-1]["prompt"]
    assert "the code in --tools" in str(log.warnings)
