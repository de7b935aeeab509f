"""`dschat grpo` and `dschat eval`: other trainers' reward functions, a teacher, and what a run tells of itself."""

import itertools
import json
import re
import statistics

import chats
import conventions
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from dschat.recipes import RECIPES
from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.rl.figures import pass_at
from dschat.utils.rl.rewards.functions import curve_names
from dschat.utils.user_code import load_from_file


@pytest.fixture
def grpo(common, actor):
    lengths = {"max_prompt_seq_len": 16, "max_answer_seq_len": 8, "per_device_generation_batch_size": 4}
    return common | lengths | {"model_name_or_path": actor, "max_steps": 2, "eval_data_path": None}


def write(folder, source):
    (folder / "f.py").write_text(source)
    return f"{folder}/f.py:f"


def parse(*arguments):
    return RECIPES["grpo"][0].parse(["--model_name_or_path=m", "--data_path=d", "--reward_function=f.py:f", *arguments])


def test_the_defaults_are_the_usual_ones_and_follow_other_flags():
    config, names = (
        parse(),
        "samples_per_prompt kl_ctl actor_learning_rate max_answer_seq_len reward_workers data_split",
    )
    assert [getattr(config, name) for name in names.split()] == [8, 0, 1e-6, 2048, 1, "0,0,1"]
    assert (config.per_device_training_batch_size, config.only_optimize_lora, config.clips) == (128, False, (0.2, 0.2))
    config = parse("--samples_per_prompt=4", "--actor_lora_dim=8", "--environment=e.py:E", "--policy_loss=gspo")
    assert (config.per_device_training_batch_size, config.only_optimize_lora, config.reward_workers) == (64, True, 0)
    assert config.clips == (3e-4, 4e-4) and parse("--policy_loss=gspo", "--cliprange=0.2").clips == (0.2, 0.2)
    assert not parse("--actor_lora_dim=8", "--no_only_optimize_lora").only_optimize_lora
    assert parse("--reward_function", "g.py:g", "f.py:f").reward_function == ("f.py:f", "g.py:g")
    assert curve_names(["a.py:f", "b.py:f", "b.py:g", "x/c.py:h", "y/c.py:h"]) == ["a.f", "b.f", "g", "c.h.4", "c.h.5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--reward_weights 1 2", "2 numbers for 1 different"),
        ("--reward_weights nan", "must be finite"),
        ("--overlong_tokens 2049", "at most --max_answer_seq_len"),
        ("--max_turns 2", "needs --tools, --environment or --agent"),
        ("--advantage_estimator gae --advantage_scale none", "is for --advantage_estimator grpo"),
    ],
)
def test_flags_that_could_not_act_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        parse(*arguments.split())


@pytest.mark.parametrize("workers", [0, 2])
def test_functions_in_each_convention_give_the_scores_worked_by_hand(tmp_path, workers):
    flags = conventions.flags(tmp_path) | {"per_device_generation_batch_size": 4, "reward_workers": workers}
    tiny.run("grpo", **flags, output_dir=tmp_path / "out")
    conventions.assert_scored_as_by_hand(tmp_path / "out")


def test_a_text_row_is_a_chat_to_the_model_and_to_the_function_which_sees_special_tags(tmp_path, grpo):
    tag = chats.tokenizer("qwen").convert_tokens_to_ids("<|body|>")

    def favour_the_tag(model):
        model.base_model.final_layer_norm.bias.fill_(0.3)
        model.get_output_embeddings().weight[tag] += 0.6

    model = chats.model(tmp_path / "model", "qwen", edit=favour_the_tag)
    function = write(
        tmp_path,
        "def f(prompts, completions, prompt, answers):\n"
        "    assert prompts == [[{'role': 'user', 'content': text}] for text in prompt]\n"
        "    assert not any('<|body|>' in text for text in answers)\n"
        "    return [turn['content'].count('<|body|>') for (turn,) in completions]",
    )
    flags = {"model_name_or_path": model, "max_prompt_seq_len": 64, "reward_function": function, "save_rollouts": True}
    tiny.run("grpo", **grpo | flags, output_dir=tmp_path / "out")
    rows = tiny.read_jsonl(tmp_path / "out/rollouts.jsonl")
    assert all(re.fullmatch(r"(?s)<\|head\|>user\n.*<\|head\|>assistant\n", row["prompt"]) for row in rows)
    assert statistics.fmean(row["score"] for row in rows) > 1


def test_a_text_that_was_put_through_the_template_by_hand_is_not_put_through_it_again(tmp_path, grpo):
    by_hand = chats.tokenizer("qwen").apply_chat_template(chats.say("cat"), add_generation_prompt=True, tokenize=False)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": f"{by_hand}<think>"}, {"prompt": "<|eot|> is?"}])
    flags = {"model_name_or_path": chats.model(tmp_path / "model", "qwen"), "max_prompt_seq_len": 64}
    function = write(tmp_path, "def f(solution_str): return 0")
    tiny.run("eval", **grpo | flags | {"eval_data_path": data}, reward_function=function, output_dir=tmp_path)
    prompts = [row["prompt"] for row in tiny.read_jsonl(tmp_path / "answers.jsonl")]
    assert prompts == [f"{by_hand}<think>", by_hand.replace("cat", "<|eot|> is?")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(solution_str, ground_truth): return 1", "no column ground_truth"),
        ("def f(solution_str): return {'acc': 1}", "has no number under 'score'"),
        ("def f(completions, truth): return 1", "takes 'truth', but the lists on offer are: .*chosen"),
        ("def f(completions): pass", "one number for each of 32 answers, not None"),
        ("async def f(completions): raise KeyError(3)", "raised KeyError: 3 .row 0"),
        ("import os\nasync def f(completions): os._exit(0)", r"called exit\(0\)"),
    ],
)
def test_a_mistake_in_such_a_function_is_named(tmp_path, grpo, source, message):
    with pytest.raises(UserError, match=f"f.py:f .*{message}"):
        tiny.run("grpo", **grpo, reward_function=write(tmp_path, source), reward_workers=0)


def test_the_gsm8k_example_checks_values_and_its_settings_parse():
    correct = load_from_file(str(tiny.ROOT / "examples/gsm8k.py"), "correct", "--reward_function")
    replies = [
        r"So it is \boxed{1200}.",
        r"\boxed{\frac{2400}{2}}",
        r"<think>\boxed{1200}</think> It is 12.",
        "no idea",
    ]
    assert correct(replies, ["600 * 2 = 1200\n#### 1,200"] * 4) == [1, 1, 0, 0]
    assert correct([[{"content": "It is 3."}]] * 2, ["#### 3", "#### "]) == [1, None]
    assert RECIPES["grpo"][0].parse(["--config", str(tiny.ROOT / "examples/gsm8k.yaml")]).system_prompt.endswith("{}.")


def test_with_only_a_teacher_the_kl_to_it_falls_by_half(tmp_path, grpo):
    def sharpen(model):
        model.base_model.final_layer_norm.bias.normal_(0, 2)

    teacher = tiny.language_model(tmp_path / "teacher", edit=sharpen)
    flags = {"teacher_model_name_or_path": teacher, "max_steps": 25, "learning_rate": 1e-2, "eval_steps": 25}
    tiny.run("grpo", **grpo | flags, keep_best=True, save_rollouts=True, output_dir=tmp_path / "out")
    first, *_, last = tiny.metrics(tmp_path / "out")
    before, after = first["start_eval_teacher_kl"], last["eval_teacher_kl"]
    assert after < before / 2 and after / last["eval_answer_len"] < before / first["start_eval_answer_len"] / 2
    assert last["flat_groups"] is None and not [warning for warning in log.warnings if "reward" in warning]
    assert tiny.fixture_json(tmp_path / "out/run.json")["best"]["metric"] == "eval_teacher_kl"

    @torch.no_grad()
    def exact_kl(folder):
        ids = torch.tensor([tiny.tokenizer().encode("the cat is")])
        ours, theirs = (
            AutoModelForCausalLM.from_pretrained(own)(ids).logits[0, -1, : len(tiny.tokenizer())].log_softmax(0)
            for own in (folder, teacher)
        )
        return (ours.exp() * (ours - theirs)).sum()

    assert exact_kl(tmp_path / "out/actor") < exact_kl(grpo["model_name_or_path"]) / 2


def test_a_teacher_with_another_vocabulary_is_refused_by_name(tmp_path, grpo):
    teacher = tiny.language_model(tmp_path / "stranger", vocabulary="tiny-gpt2")
    with pytest.raises(UserError, match="--teacher_model_name_or_path .*stranger has another vocabulary than --actor"):
        tiny.run("grpo", **grpo, teacher_model_name_or_path=teacher)


@pytest.mark.parametrize(("answers", "passes"), [(5, 0), (5, 2), (6, 5), (4, 4)])
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(answers, passes):
    for k in range(1, answers + 1):
        subsets = [min(subset) < passes for subset in itertools.combinations(range(answers), k)]
        assert pass_at(k, answers, passes) == pytest.approx(statistics.fmean(subsets))


def test_eval_gives_what_a_runs_own_evaluation_gave_and_what_its_answers_add_up_to(tmp_path, grpo, common, capsys):
    function = write(tmp_path, "def f(completions): return [len(text) % 3 - 1 for text in completions]")
    flags = {"eval_data_path": common["eval_data_path"], "eval_steps": 2, "eval_samples": 3, "actor_lora_dim": 2}
    tiny.run("grpo", **grpo | flags, reward_function=function, output_dir=tmp_path / "run")
    first, last = tiny.metrics(tmp_path / "run")
    saved = tiny.read_jsonl(tmp_path / "run/eval_answers.jsonl")
    for model, row, prefix, step in (
        (grpo["model_name_or_path"], first, "start_", 0),
        (tmp_path / "run/actor/adapter", last, "", 2),
    ):
        tiny.run("eval", config=tmp_path / "run/run.yaml", model_name_or_path=model, output_dir=tmp_path / "eval")
        found, answers = (
            tiny.fixture_json(tmp_path / "eval/eval.json"),
            tiny.read_jsonl(tmp_path / "eval/answers.jsonl"),
        )
        assert [{"step": step} | answer for answer in answers] == [answer for answer in saved if answer["step"] == step]
        scores = [[answer["score"] for answer in answers if answer["row"] == number] for number in range(16)]
        for name, by_prompt in {
            "eval_reward": [sum(own) / 3 for own in scores],
            "eval_pass_at_1": [own.count(1) / 3 for own in scores],
            "eval_pass_at_3": [float(1 in own) for own in scores],
        }.items():
            wanted = pytest.approx([statistics.fmean(by_prompt), statistics.stdev(by_prompt) / 4])
            assert [found[name], found[f"{name}_se"]] == wanted == [row[prefix + name], row[f"{prefix}{name}_se"]]
    assert "On 16 prompts with 3 answer(s) each" in (out := capsys.readouterr().out) and "no effect on" in out
    assert sorted(file.name for file in (tmp_path / "eval").glob("*.*")) == ["answers.jsonl", "eval.json", "eval.yaml"]


def test_eval_takes_a_reward_model_a_teacher_and_held_back_rows_and_plans_no_optimizer(tmp_path, grpo, reward, capsys):
    flags = grpo | {"critic_model_name_or_path": reward, "teacher_model_name_or_path": grpo["model_name_or_path"]}
    tiny.run("eval", **flags, greedy=True, output_dir=tmp_path)
    found, out = tiny.fixture_json(tmp_path / "eval.json"), capsys.readouterr().out
    assert (
        found["prompts"] == 2 and abs(found["eval_teacher_kl"]) < 1e-5 and "optimizer" not in out and "teacher" in out
    )
    answers = tiny.read_jsonl(tmp_path / "answers.jsonl")
    assert found["eval_reward"] == pytest.approx(statistics.fmean(row["score"] for row in answers)) != 0
    large = "eval --model_name_or_path meta-llama/Llama-2-70b-hf --eval_data_path d --reward_function f --json --gpus 8"
    assert tiny.run("plan", *large.split(), zero_stage=0) == 3
    assert json.loads(capsys.readouterr().out)["advice"][0].startswith("--actor_zero_stage 3 (")


def test_a_run_of_flat_groups_says_so_in_its_log_and_at_the_top_of_its_report(tmp_path, grpo, capsys):
    runs = {"dead": "[0] * len(completions)", "alive": "[len(text) % 2 for text in completions]"}
    for name, scores in runs.items():
        flags = {"reward_function": write(tmp_path, f"def f(completions): return {scores}"), "seed": len(name)}
        tiny.run("grpo", **grpo | flags, learning_rate=0.03, eval_steps=1, eval_samples=2, output_dir=tmp_path / name)
        assert ("Warning: Nearly all groups are flat" in capsys.readouterr().out) == (name == "dead")
        tiny.run("report", tmp_path / name)
    dead, alive = ((tmp_path / name / "report.html").read_text() for name in runs)
    assert "All groups were flat" in dead.partition("<table")[0] and "were flat" not in alive
    assert "Share of flat groups: 1." in dead and 'alt="Reward"' not in dead and "Clip fraction: 0." in alive
    plotted = set(re.findall('<img alt="(.*?)"', alive))
    assert plotted >= {
        "Reward",
        "Held-out pass@1",
        "Gradient norm, before clipping",
        "Entropy per token",
        "Answer length",
    }
    assert not plotted & {"Actor loss", "Learning rate", "reward/f", "KL per sequence", "Sampler-trainer log-prob gap"}
    tiny.run("report", tmp_path / "dead", tmp_path / "alive")
    both = (tmp_path / "dead/report.html").read_text()
    assert re.findall(r"<tr><td>(--\w+)", both) == ["--seed"] and 'alt="Share of flat groups"' in both


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({}, "Each"),
        ({"cliprange_high": 0.28}, "Warning: Each"),
        ({"policy_loss": "gspo", "ppo_epochs": 2, "gradient_accumulation_steps": 2}, "Warning: Each"),
        ({"cliprange_high": 0.28, "per_device_training_batch_size": 16}, None),
    ],
)
def test_a_run_says_when_no_clip_can_act(tmp_path, grpo, capsys, flags, said):
    function = write(tmp_path, "def f(completions): return list(map(len, completions))")
    tiny.run("grpo", **grpo | flags, reward_function=function, learning_rate=0.03, output_dir=tmp_path / "out")
    assert re.findall(r"(?m)^(.*Each) answer .* no clip can act", capsys.readouterr().out) == [said] * bool(said)
    assert (max(tiny.metrics(tmp_path / "out", "clip_fraction")) == 0) == bool(said)
