"""A command with few flags trains the right thing, and a stored run keeps the defaults that it began with."""

import json
import math
import random
import re
import shutil
from pathlib import Path

import chats
import numpy as np
import pytest
import tiny
import torch
import yaml
from chats import prompt_ids, say
from launchers import command_of
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from dschat.recipes import RECIPES
from dschat.utils import log
from dschat.utils.data.splits import is_held_out
from dschat.utils.errors import DoesNotFit, Stopped, UserError
from dschat.utils.runtime import lengths

NEEDED = {"rlhf": "--reward_function=f.py:f", "grpo": "--reward_function=f.py:f --data_path=d"}


def parsed(command, flags=""):
    return RECIPES[command][0].parse(f"--model_name_or_path=m {NEEDED.get(command, '')} {flags}".split())


def used(folder):
    return yaml.safe_load((folder / "run.yaml").read_text())


def numbered(count, prompt="cat {}"):
    return [{"prompt": prompt.format(n), "chosen": " red", "rejected": " lamp"} for n in range(count)]


@pytest.fixture
def rows(tmp_path):
    return lambda data, name="rows": tiny.write_jsonl(tmp_path / f"{name}.jsonl", data)


@pytest.fixture
def as_script(monkeypatch):
    monkeypatch.setattr("dschat.utils.flags.command_line.is_script", True)


def test_the_rates():
    rates = {command: parsed(command, "--lora_dim=8") for command in ("sft", "dpo", "reward")}
    assert [(own.learning_rate, own.lora_learning_rate) for own in rates.values()] == [
        (2e-5, 2e-4),
        (1e-6, 1e-5),
        (5e-5, 2e-4),
    ]
    assert not parsed("sft", "--lora_dim=8 --train_experts").only_optimize_lora
    assert parsed("grpo", "--lora_dim=8 --learning_rate=3e-5").actor_lora_learning_rate == 3e-5
    assert parsed("sft", "--lora_dim=8 --learning_rate=2e-5").lora_learning_rate == 2e-5  # though it is the default


def test_a_command_and_a_script_differ_in_their_conventions_alone(monkeypatch):
    def differences(flags):
        command = parsed("sft", flags).values()
        with monkeypatch.context() as patch:
            patch.setattr("dschat.utils.flags.command_line.is_script", True)
            script = parsed("sft", flags).values()
        return {name: (script[name], value) for name, value in command.items() if value != script[name]}

    assert differences("--lora_dim=8 --learning_rate=1e-5") == {
        "only_optimize_lora": (False, True),
        "lora_alpha": (1, 32),
        "lora_start": ("original", "peft"),
        "lora_learning_rate": (5e-4, 1e-5),
        "loss_on": ("all_text", "assistant"),
    }
    assert differences("--lora_dim=8 --lora_alpha=1").keys() == {"only_optimize_lora", "loss_on"}


def test_the_originals_launchers_give_its_settings_but_for_those_that_the_manual_lists(as_script):
    commands = {"step1": "sft", "step2_reward": "reward", "step2_dpo": "dpo", "step3": "rlhf"}
    entries, differing = tiny.fixture_json("flags.json")["entry_points"], set()
    for script in tiny.fixture_json("launchers.json")["scripts"]:
        if script.get("launcher") != "deepspeed":
            continue
        command = commands[script["entry_point"]]
        found = command_of(tiny.ROOT / script["path"], *["a", "c"] * (command == "rlhf"))
        config = RECIPES[command][0].parse(found[found.index("main.py") + 1 :])
        assert (config.lora_alpha, config.lora_start) == (1, "original")
        for flag in entries[script["entry_point"]]["flags"]:
            name, default = flag["name"][2:], flag["default"]
            if name in config.values() and name not in config.given and default is not None:
                is_measured = name in ("max_seq_len", "max_prompt_seq_len") and config.is_open(name)
                if is_measured or getattr(config, name) != (tuple(default) if isinstance(default, list) else default):
                    differing.add(name)
    listed = (tiny.ROOT / "docs/migration.md").read_text().partition("### Defaults that differ")[2].partition("\n#")[0]
    assert "learning_rate" in differing and not [name for name in differing if f"`--{name}`" not in listed]


def test_ones_own_data_is_all_used_and_every_step_holds_out_the_same_prompts(tmp_path, actor, rows, capsys):
    data = rows([row for row in numbered(100) for _ in range(2)])
    for command in ("sft", "dpo", "reward"):
        tiny.run(command, model_name_or_path=actor, data_path=data, max_steps=1, output_dir=tmp_path / command)
        out = capsys.readouterr().out
        assert "Training on 190 of 200 rows." in out and "Evaluating on 10 rows" in out and not log.warnings
    flags = {"model_name_or_path": actor, "data_path": data, "max_answer_seq_len": 2, "max_steps": 1}
    flags |= {"critic_model_name_or_path": tmp_path / "reward"}
    tiny.run("rlhf", **flags, output_dir=tmp_path / "all")
    assert "Training on 200 of 200 rows." in capsys.readouterr().out
    tiny.run("rlhf", **flags, eval_steps=1, output_dir=tmp_path / "rlhf")
    held_out = {row["prompt"] for row in tiny.read_jsonl(tmp_path / "rlhf/eval_answers.jsonl")}
    assert len(held_out) == 5 and "Training on 190 of 200 rows." in capsys.readouterr().out

    others = rows([row for row in numbered(100) if row["prompt"] in held_out], "held out")
    tiny.run(
        "sft", model_name_or_path=actor, data_path=data, eval_data_path=others, max_steps=1, output_dir=tmp_path / "b"
    )
    losses = [tiny.metrics(tmp_path / name, "start_eval_loss")[0] for name in ("sft", "b")]
    assert losses[0] == pytest.approx(losses[1])
    with pytest.raises(UserError, match="trained on all of --data_path"):
        tiny.run("eval", **flags | {"model_name_or_path": tmp_path / "all/actor"})


@pytest.mark.parametrize("seed", range(20))
def test_a_twentieth_is_held_out_and_no_prompt_is_on_both_sides(seed):
    draw = np.random.default_rng(seed)
    count = int(draw.choice([5, 40, 3000, 30_000]))
    prompts = draw.integers(2**63, size=count // int(draw.integers(1, 3)))[draw.integers(count // 2, size=count)]
    held = is_held_out(prompts)
    assert not set(prompts[held]) & set(prompts[~held])
    assert min(500, count // 20) - 10 <= held.sum() <= min(500, count // 10)


def test_steps_that_share_ones_own_data_never_overlap_whichever_of_them_evaluate(tmp_path, actor, rows, function):
    flags = {"model_name_or_path": actor, "data_path": rows(numbered(60)), "data_split": "0,1,1", "save_rollouts": True}
    flags |= {"reward_function": function("return [0] * len(answers)"), "max_answer_seq_len": 1}
    prompts = []
    for eval_steps in (0, 9):
        tiny.run("rlhf", **flags, eval_steps=eval_steps, output_dir=tmp_path / str(eval_steps))
        prompts.append({row["prompt"] for row in tiny.read_jsonl(tmp_path / str(eval_steps) / "rollouts.jsonl")})
    held_out = {row["prompt"] for row in tiny.read_jsonl(tmp_path / "9/eval_answers.jsonl")}
    assert len(prompts[0]) == 30 and len(held_out) == 3 and prompts[1] == prompts[0] - held_out


def test_each_epoch_of_a_small_file_is_an_update_so_that_its_run_can_be_made_longer(tmp_path, actor, rows):
    tiny.run("sft", model_name_or_path=actor, data_path=rows(numbered(6)), output_dir=tmp_path / "out")
    tiny.run("sft", num_train_epochs=3, resume=True, output_dir=tmp_path / "out")
    assert tiny.metrics(tmp_path / "out", "epoch") == [1, 2, 3]


def test_the_default_set_is_read_only_with_no_data_flag():
    assert parsed("sft").data_path == ("Dahoas/rm-static",)
    assert parsed("sft", "--sft_only_data_path=mine.jsonl").data_path == ()
    with pytest.raises(UserError, match="no data to train on"):
        parsed("sft", "--eval_data_path=mine.jsonl")


@pytest.mark.parametrize("is_script", [False, True])
def test_a_chat_model_learns_text_rows_as_its_own_replies(tmp_path, rows, capsys, monkeypatch, is_script):
    monkeypatch.setattr("dschat.utils.flags.command_line.is_script", is_script)
    model = chats.model(tmp_path / "model", "gemma")
    tiny.run(
        "sft", model_name_or_path=model, data_path=rows([{"prompt": "cat", "answer": "red"}]), output_dir=tmp_path / "a"
    )
    out, tokenizer = capsys.readouterr().out, chats.tokenizer("gemma")
    assert repr(tokenizer.decode(prompt_ids(tokenizer, say("cat"))) + "red<|eot|>") in out
    assert "The loss counts only: ['red<|eot|>']" in out and not log.warnings

    tiny.run("sft", model_name_or_path=model, data_path=rows([{"text": "the cat"}]), output_dir=tmp_path / "b")
    assert "'the cat<|endoftext|>'" in capsys.readouterr().out


def test_a_model_that_was_trained_on_plain_text_goes_on_with_it(tmp_path, rows, capsys):
    flags = {"data_path": rows(numbered(2)), "model_name_or_path": chats.model(tmp_path / "model", "gemma")}
    tiny.run("sft", **flags, prompt_format="plain", output_dir=tmp_path / "plain")
    tiny.run("dpo", **flags | {"model_name_or_path": tmp_path / "plain"})
    assert "<|head|>" not in capsys.readouterr().out


def test_lengths_come_from_the_data_and_few_rows_may_go(tmp_path, actor, rows, capsys):
    def run(long, words, **flags):
        data = rows(numbered(40 - long) + numbered(long, "{} " + "cat " * words))
        tiny.run("sft", model_name_or_path=actor, data_path=data, hold_out="none", output_dir=tmp_path / "out", **flags)
        return used(tmp_path / "out")["max_seq_len"], capsys.readouterr().out

    longest = len(tiny.tokenizer().encode("39 " + "cat " * 100 + " red")) + 1
    limit, out = run(40, 100)
    assert limit == longest and "Training on 40 of 40 rows." in out
    limit, out = run(2, 300)  # beyond the model's 256 positions
    assert limit < 10 and "Training on 38 of 40 rows; 2 dropped for being longer" in out
    with pytest.raises(UserError, match="3 of 40 rows do not fit --max_seq_len 256.*--long_rows cut"):
        run(3, 300)
    assert (
        "Training on 37 of 40 rows; 3 dropped because the prompt fills" in run(3, 100, max_seq_len=64, loss_on="all")[1]
    )
    with pytest.raises(UserError, match="no rows to train on.*40 dropped because the prompt fills --max_seq_len 64"):
        run(40, 100, max_seq_len=64, loss_on="all")


def test_lengths_shrink_to_what_the_plan_has_room_for(tmp_path, actor, rows, monkeypatch):
    monkeypatch.setattr(lengths.PlacementSearch, "any_fits", lambda search: search.config.sequence_tokens <= 60)
    flags = {"model_name_or_path": actor, "data_path": rows(numbered(99) + numbered(1, "cat " * 99)), "max_steps": 1}
    tiny.run("sft", **flags, output_dir=tmp_path / "sft")
    assert used(tmp_path / "sft")["max_seq_len"] < 10
    with pytest.raises(DoesNotFit):
        tiny.run("sft", **flags, host_memory_gib=0.01)


def test_grpo_and_eval_stop_if_most_answers_are_cut_at_the_default(tmp_path, rows, function, capsys):
    model = tiny.language_model(tmp_path / "model", max_position_embeddings=24, num_hidden_layers=1)
    flags = {"model_name_or_path": model, "reward_function": function("return [0] * len(answers)"), "reward_workers": 0}
    data = rows(numbered(4))
    room = 24 - len(tiny.tokenizer().encode("cat 0"))
    for command, own in (("grpo", {"data_path": data}), ("eval", {"eval_data_path": data})):
        with pytest.raises(UserError, match=f"were cut at the default of {room} tokens.*--max_answer_seq_len"):
            tiny.run(command, **flags | own)
        tiny.run(command, **flags | own, max_answer_seq_len=room)
    assert f"did not end within --max_answer_seq_len {room}" in capsys.readouterr().out
    assert parsed("grpo").max_answer_seq_len == 2048


def test_ppo_reaches_its_rate_in_a_short_run(tmp_path, rlhf):
    flags = rlhf | {"num_warmup_steps": None, "lr_scheduler_type": None, "max_answer_seq_len": 1, "max_steps": 12}
    tiny.run("rlhf", **flags, output_dir=tmp_path)
    assert max(tiny.metrics(tmp_path, "learning_rate")) == 1e-3 and used(tmp_path)["num_warmup_steps"] == 1
    assert parsed("rlhf").warmup_updates(5000) == 100 and parsed("rlhf", "--num_warmup_steps=7").warmup_updates(10) == 7


def test_a_reward_model_that_scores_far_from_0_is_not_clipped_flat(tmp_path, rlhf, supervised):
    folder = Path(tiny.reward_model(tmp_path / "far", scale=0.1))
    weights = torch.load(folder / "pytorch_model.bin")
    head = weights["v_head.weight"][0]
    weights["rwtransformer.final_layer_norm.bias"] = 9 * head / head.square().sum()
    torch.save(weights, folder / "pytorch_model.bin")
    tiny.run("reward", **supervised | {"model_name_or_path": folder, "learning_rate": 0}, output_dir=tmp_path / "ours")
    low, high = tiny.fixture_json(tmp_path / "ours/config.json")["dschat"]["usual_scores"]
    assert 8 < low <= high < 10
    for model in (folder, tmp_path / "ours"):
        tiny.run("rlhf", **rlhf | {"critic_model_name_or_path": model}, output_dir=tmp_path / "out")
        assert min(tiny.metrics(tmp_path / "out", "reward")) > 8
        assert tiny.metrics(tmp_path / "out", "clipped_share") == [0, 0]


def test_dpo_starts_at_its_reference_on_a_model_with_dropout(tmp_path, supervised):
    flags = supervised | {"model_name_or_path": tiny.language_model(tmp_path / "model", "gpt2"), "learning_rate": 0}
    tiny.run("dpo", **flags, output_dir=tmp_path / "out")
    assert tiny.metrics(tmp_path / "out", "loss") == pytest.approx([math.log(2)] * 2)


def test_lora_follows_plain_peft_with_the_same_rank_alpha_rate_and_rows(tmp_path, rows):
    start, tokenizer = tiny.language_model(tmp_path / "start", "llama", hidden_size=256), tiny.tokenizer()
    flags = {
        "model_name_or_path": start,
        "data_path": rows(numbered(1)),
        "lora_dim": 4,
        "lora_alpha": 8,
        "max_steps": 6,
    }
    flags |= {"learning_rate": 1e-4, "lr_scheduler_type": "constant", "per_device_train_batch_size": 1}
    ids = torch.tensor([tokenizer.encode("cat 0 red") + [0]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer.encode("cat 0")), -100)

    def by_peft(seed):
        torch.manual_seed(seed)
        settings = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(start), settings)
        adamw, losses = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.95), weight_decay=0), []
        for _ in range(6):
            losses.append(model(input_ids=ids, labels=labels).loss)
            adamw.zero_grad()
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            adamw.step()
        return (losses[0] - losses[-1]).item()

    tiny.run("sft", **flags, output_dir=tmp_path / "out")
    losses = tiny.metrics(tmp_path / "out", "loss")
    assert losses[0] - losses[-1] == pytest.approx(np.mean(list(map(by_peft, range(3)))), rel=0.2)
    assert all(".lora_" in name for name in tiny.weights(tmp_path / "out/adapter")) and not log.warnings[1:]


def test_run_yaml_holds_every_value_and_its_defaults_give_way_to_new_flags(tmp_path, actor, rows):
    tiny.run("sft", model_name_or_path=actor, data_path=rows(numbered(4)), lora_dim=2, output_dir=tmp_path / "a")
    values, file = used(tmp_path / "a"), f"--config={tmp_path}/a/run.yaml"
    assert (values["learning_rate"], values["lora_alpha"], values["loss_on"]) == (2e-5, 32, "assistant")
    again = parsed("sft", f"{file} --model_name_or_path={actor}")
    assert not again.is_open("max_seq_len") and again.lora_learning_rate == 2e-4 and "lora_alpha" not in again.given
    assert parsed("sft", f"{file} --learning_rate=3e-4").lora_learning_rate == 3e-4
    assert parsed("sft", f"{file} --data_path=other.jsonl").is_open("max_seq_len")
    assert parsed("dpo", file).lora_learning_rate == 1e-5


def test_a_resumed_run_keeps_its_value_of_any_flag_that_is_not_given(tmp_path, supervised):
    flags = supervised | {"max_steps": 3, "weight_decay": 0.3, "lora_dim": 2, "max_seq_len": None}
    tiny.run("sft", **flags, output_dir=tmp_path / "whole")
    with pytest.raises(Stopped):
        tiny.run("sft", **flags, max_runtime=1e-3, output_dir=tmp_path / "cut")
    tiny.run("sft", resume=True, output_dir=tmp_path / "cut")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert not log.warnings


@pytest.mark.parametrize("command", ["sft", "dpo", "rlhf"])
def test_a_checkpoint_from_under_the_old_defaults_resumes_to_the_same_end(tmp_path, monkeypatch, command):
    shutil.unpack_archive(tiny.FIXTURES / "old-defaults.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    tiny.run(command, *json.loads(Path("commands.json").read_text())[command].split(), resume=True)
    name = "actor_loss" if command == "rlhf" else "loss"
    assert tiny.metrics(command, name) == pytest.approx(tiny.metrics(f"ends/{command}", name), abs=1e-5)
    # The gradient of a key's bias is only rounding, which differs from CPU to CPU, and which Adam blows up.
    end = Path(command, "actor" * (command == "rlhf"))
    tiny.assert_same_training(end, f"ends/{command}", "actor", tolerance=1e-3, without="query_key_value.bias")
    changed = re.findall(r"(--\w+) from", " ".join(log.warnings))
    assert all(name.endswith("model_name_or_path") for name in changed) and "compared" not in str(log.warnings)


def test_a_template_that_prints_the_date_keeps_the_runs_first_day(tmp_path, rows, capsys):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + chats.TEMPLATES["gemma"])
    flags = {"model_name_or_path": chats.model(tmp_path / "model", "gemma"), "data_path": rows(numbered(2))}
    flags |= {"chat_template": tmp_path / "dated.jinja", "output_dir": tmp_path / "out"}
    tiny.run("sft", **flags, template_date="2020-02-03", max_steps=1)
    tiny.run("sft", **flags, max_steps=2, resume=True)
    assert capsys.readouterr().out.count("03 Feb 2020") == 2


@pytest.mark.parametrize("command", RECIPES)
def test_every_command_takes_the_short_names_and_plans_with_only_a_model(command, actor, capsys):
    assert tiny.run("plan", command, model_name_or_path=actor, lora_dim=4, learning_rate=1e-5, zero_stage=1) == 0
    assert "from its data" in capsys.readouterr().out


def test_a_slip_is_hinted_at_but_no_flag_of_another_meaning():
    draw, flags = random.Random(0), RECIPES["grpo"][0].parser()._option_string_actions
    for name in draw.sample(sorted(name for name in flags if len(name) > 12 and "no_" not in name), 20):
        with pytest.raises(UserError, match=f"did you mean {name}"):
            parsed("grpo", f"{name[:5]}x{name[5:]}=1")
    with pytest.raises(UserError) as error:
        parsed("grpo", "--min_steps=1 --max_length=9 --lora_dropout=0.1 --num_generations=4 --use_vllm")
    assert "did you mean" not in str(error.value) and str(error.value).count("no such flag") == 3
    assert "--samples_per_prompt" in str(error.value) and "own decoder" in str(error.value)
