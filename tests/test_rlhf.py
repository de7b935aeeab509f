import json
import random
import re
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, GenerationConfig

from dschat.step3_rlhf_finetuning import advantages
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.utils import log
from dschat.utils.engine.predictor import Predictor
from dschat.utils.errors import RunError, UserError
from dschat.utils.rl.samples import Experience
from dschat.utils.rl.schedule import Schedule

METRICS = (
    "step reward kl entropy answer_len actor_loss critic_loss logprob_gap samples_per_s "
    "rollout_s train_s peak_gpu_gib host_rss_gib"
)


def test_run_writes_the_originals_lines_folders_and_boards(tmp_path, rlhf, capsys):
    text = tmp_path / "text.txt"
    text.write_text("the cat is red and small\n" * 200)
    flags = {"enable_ema": True, "enable_tensorboard": True, "tensorboard_path": tmp_path, "print_answers": True}
    flags |= {"unsupervised_dataset_name": text, "save_rollouts": True, "enable_hybrid_engine": True, "max_steps": 4}
    tiny.run("rlhf", **rlhf | flags, output_dir=tmp_path)
    out, rows = capsys.readouterr().out, tiny.metrics(tmp_path)
    assert re.findall(
        r"^Epoch: 0 \| Step: (\d) \| PPO Epoch: 1 \| Actor Loss: \S+ \| Critic Loss: \S+ \| Unsup", out, re.M
    ) == list("0123")
    for start in (
        "End-to-End => Latency",
        "Generation => Latency",
        "Training   => Latency",
        "--- prompt -->",
        "--- ans    -->",
    ):
        assert out.count(f"\n{start}") == 4
    assert (
        f"Average reward score: {rows[0]['reward']} | EMA" in out
        and out.count("--enable_hybrid_engine has no effect") == 1
    )
    assert [row["step"] for row in rows] == [1, 2, 3, 4] and all(
        row[key] is not None for row in rows for key in METRICS.split()
    )
    assert rows[-1]["unsupervised_loss"] < rows[0]["unsupervised_loss"] - 0.3
    assert [list(row) for row in tiny.read_jsonl(tmp_path / "rollouts.jsonl")] == [
        ["step", "prompt", "answer", "score"]
    ] * 32
    assert {path.parent.name for path in tmp_path.glob("*/model.safetensors")} == {"actor", "critic", "actor_ema"}
    tags = EventAccumulator(str(tmp_path / "step3_tensorboard_logs")).Reload().Tags()["scalars"]
    assert set(tags) == {"reward", "actor_loss", "critic_loss", "actor_loss_sum", "critic_loss_sum"}
    assert (
        len(
            EventAccumulator(str(tmp_path / "ds_tensorboard_logs/step3_critic_tensorboard"))
            .Reload()
            .Scalars("Train/Samples/lr")
        )
        == 4
    )


def test_ema_moves_by_the_decay_to_the_power_of_the_batches(tmp_path, rlhf, actor):
    tiny.run("rlhf", **rlhf | {"max_steps": 1}, gradient_accumulation_steps=3, enable_ema=True, output_dir=tmp_path)
    start, end = tiny.weights(actor), tiny.weights(tmp_path / "actor")
    wanted = {name: start[name].lerp(end[name], 1 - 0.992**3) for name in start}
    torch.testing.assert_close(tiny.weights(tmp_path / "actor_ema"), wanted, atol=1e-7, rtol=0)


# Two whose configs have dropout, and one that decodes by `generate`.
@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom"])
def test_first_update_has_kl_0_whatever_the_folders_dropout_and_generation_defaults(tmp_path, rlhf, family):
    actor, reward = tiny.language_model(tmp_path / "a", family), tiny.reward_model(tmp_path / "r", family)
    GenerationConfig(
        do_sample=True, top_k=1, temperature=0.1, repetition_penalty=3.0, min_new_tokens=5
    ).save_pretrained(actor)
    models = {
        "actor_model_name_or_path": actor,
        "critic_model_name_or_path": reward,
        "actor_lora_dim": 4,
        "critic_lora_dim": 4,
    }
    tiny.run("rlhf", **rlhf | models, temperature=0.8, top_k=40, output_dir=tmp_path / "out")
    first, second = tiny.metrics(tmp_path / "out")
    assert abs(first["kl"]) < 1e-5 < abs(second["kl"]) and max(first["logprob_gap"], second["logprob_gap"]) < 1e-4


@pytest.mark.parametrize(
    "extra", [{}, {"whiten_advantages": True, "ppo_epochs": 2}, {"critic_model_name_or_path": "other"}], ids=str
)
def test_chunk_sizes_change_neither_answers_nor_the_update(tmp_path, rlhf, actor, extra):
    if "critic_model_name_or_path" in extra:
        extra = {"critic_model_name_or_path": tiny.reward_model(tmp_path / "r", "gpt2", "tiny-gpt2")}
    for name, chunks in (
        ("whole", {}),
        ("cut", {"rollout_batch_size": 3, "micro_batch_tokens": 25, "recompute_layers": 2}),
    ):
        tiny.run(
            "rlhf",
            **rlhf | extra | chunks,
            gradient_accumulation_steps=2,
            save_rollouts=True,
            output_dir=tmp_path / name,
        )
    whole, cut = (
        [row["answer"] for row in tiny.read_jsonl(tmp_path / name / "rollouts.jsonl")] for name in ("whole", "cut")
    )
    assert whole == cut and 0 < tiny.metrics(tmp_path / "cut")[0]["stopped_share"] < 1
    tiny.assert_same_training(tmp_path / "whole/actor", tmp_path / "cut/actor", actor)


def test_skipping_the_old_passes_changes_nothing(tmp_path, rlhf, actor, monkeypatch):
    forward, counts = Predictor.forward, []

    def counted(model, data, phase):
        counts.extend([len(data)] * (phase == "old log-prob pass"))
        return forward(model, data, phase)

    monkeypatch.setattr(Predictor, "forward", counted)
    rlhf = rlhf | {"per_device_generation_batch_size": 12, "gradient_accumulation_steps": 3}
    tiny.run("rlhf", **rlhf, output_dir=tmp_path / "skipped")
    assert counts == [4, 0]  # only the batch that waits, which the second update mixes with fresh ones
    monkeypatch.setattr(advantages.Estimator, "needing_old_pass", lambda _, samples, __: samples)
    tiny.run("rlhf", **rlhf, output_dir=tmp_path / "kept")
    assert counts[2:] == [24, 12]
    tiny.assert_same_training(tmp_path / "skipped/actor", tmp_path / "kept/actor", actor)
    assert tiny.metrics(tmp_path / "kept", "critic_loss") == pytest.approx(
        tiny.metrics(tmp_path / "skipped", "critic_loss"), rel=1e-4
    )


def test_schedule_keeps_rounds_epochs_and_the_last_short_update():
    flags = {"per_device_generation_batch_size": 2, "generation_batches": 2, "per_device_training_batch_size": 3}
    config = RLHFConfig(
        actor_model_name_or_path="a",
        reward_function="f",
        ppo_epochs=2,
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        **flags,
    )
    schedule, seen = Schedule(config, prompts=5, ranks=1), []
    for _ in range(schedule.updates):
        schedule.add([Experience([1, 1], [1], True, index) for index in schedule.prompts_due()])
        seen.append([[sample.index for sample in batch] for batch in schedule.take_update()[0]])
    assert seen == [[[0, 1, 2], [3], [0, 1, 2]], [[3], [4, 5, 6], [7]], [[4, 5, 6], [7], [8, 9]], [[8, 9]]]
    assert not schedule.prompts_due() and not schedule.rounds


@pytest.mark.parametrize("seed", range(20))
def test_the_schedule_foresees_which_samples_outlive_their_update(seed):
    draw = random.Random(seed)
    names = (
        "generation_batches ppo_epochs samples_per_prompt gradient_accumulation_steps per_device_training_batch_size"
    )
    sizes = {name: draw.randint(1, 4) for name in [*names.split(), "per_device_generation_batch_size"]}
    config = RLHFConfig(actor_model_name_or_path="a", reward_function="f", **sizes)
    schedule = Schedule(config, prompts=draw.randint(1, 40), ranks=draw.randint(1, 3))
    for _ in range(schedule.updates):
        due = schedule.prompts_due()
        foreseen, fresh = (
            schedule.outliving(len(due)),
            [Experience([1, 1], [1], True) for _ in range(len(due) * config.samples_per_prompt)],
        )
        schedule.add(fresh)
        schedule.take_update()
        waiting = {s for round in schedule.rounds for start, end in round.batches for s in round.samples[start:end]}
        assert foreseen == {number for number, sample in enumerate(fresh) if sample in waiting}


def test_tokens_that_the_actor_did_not_choose_are_context_also_after_a_checkpoint():
    sample = Experience([5, 6, 7, 8, 9, 4], action_positions=[2, 5], stopped=True)
    for one in (sample, Experience.from_json(sample.to_json())):
        assert (one.tokens, one.answer, one.prompt) == ([5, 6, 7, 8, 9, 4], [7, 4], [5, 6])


@pytest.mark.parametrize("estimator", ["gae", "rloo", "grpo"])
def test_each_estimator_learns_to_use_a_token_from_rewards_far_below_0(tmp_path, rlhf, function, estimator):
    actor = tiny.language_model(tmp_path / "a", initializer_range=0.02)
    GenerationConfig(do_sample=False).save_pretrained(actor)
    flags = {
        "actor_model_name_or_path": actor,
        "critic_model_name_or_path": None,
        "actor_learning_rate": 1e-2,
        "max_steps": 16,
    }
    flags |= {
        "reward_function": function("return [a.count('a') - 30 for a in answers]"),
        "per_device_training_batch_size": 32,
    }
    tiny.run(
        "rlhf",
        **rlhf | flags,
        kl_ctl=0.01,
        advantage_estimator=estimator,
        samples_per_prompt=4,
        output_dir=tmp_path / "out",
    )
    rewards = tiny.metrics(tmp_path / "out", "reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 2
    assert (tmp_path / "out/critic").exists() == (estimator == "gae")


def test_a_whole_critic_learns_from_a_reward_model(tmp_path, rlhf):
    tiny.run(
        "rlhf",
        **rlhf | {"max_steps": 20, "actor_learning_rate": 5e-3},
        gradient_accumulation_steps=3,
        kl_ctl=0.01,
        output_dir=tmp_path,
    )
    rewards = tiny.metrics(tmp_path, "reward")
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 1


def test_value_head_learns_a_reward_that_the_first_of_128_tokens_decides(tmp_path, rlhf, function):
    actor = tiny.language_model(tmp_path / "a", initializer_range=0.02, num_hidden_layers=1)
    flags = {
        "actor_model_name_or_path": actor,
        "critic_model_name_or_path": None,
        "max_answer_seq_len": 128,
        "max_steps": 24,
    }
    flags |= {
        "reward_function": function("return [a[:1].isascii() and a[:1].isalpha() for a in answers]"),
        "actor_learning_rate": 2e-2,
    }
    tiny.run(
        "rlhf",
        **rlhf | flags,
        gradient_accumulation_steps=16,
        prompt_template="{prompt}~",
        kl_ctl=0,
        output_dir=tmp_path / "out",
    )
    rewards = tiny.metrics(tmp_path / "out", "reward")
    assert fmean(rewards[:2]) < 0.35 and fmean(rewards[-2:]) > 0.55
    assert tiny.metrics(tmp_path / "out", "kl") == [None] * 24


def test_1024_plus_1024_trains_and_one_more_is_refused_before_weights_load(tmp_path, rlhf):
    shape = {"max_position_embeddings": 2048, "num_hidden_layers": 1}
    actor = tiny.language_model(tmp_path / "a", "opt", edit=lambda model: model.lm_head.weight[0].zero_(), **shape)
    reward = tiny.reward_model(tmp_path / "r", "opt", **shape)
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "the cat " * 900}] * 2)
    flags = rlhf | {
        "actor_model_name_or_path": actor,
        "critic_model_name_or_path": reward,
        "data_path": data,
        "max_steps": 1,
    }
    flags |= {
        "max_prompt_seq_len": 1024,
        "max_answer_seq_len": 1024,
        "actor_lora_dim": 2,
        "per_device_generation_batch_size": 1,
    }
    tiny.run("rlhf", **flags, greedy=True, output_dir=tmp_path / "out")
    assert tiny.metrics(tmp_path / "out", "answer_len") == [1024]
    Path(actor, "model.safetensors").unlink()
    with pytest.raises(UserError, match="is 2049 tokens, but the actor .* has 2048 positions"):
        tiny.run("rlhf", **flags | {"max_answer_seq_len": 1025})


def test_the_critics_limit_is_checked_and_a_long_prompt_keeps_its_cue(tmp_path, rlhf, capsys):
    flags = rlhf | {"critic_model_name_or_path": tiny.reward_model(tmp_path / "r", "gpt2", max_position_embeddings=23)}
    with pytest.raises(UserError, match="the critic .* has 23 positions"):
        tiny.run("rlhf", **flags)
    data = tiny.write_jsonl(
        tmp_path / "d.jsonl", [{"prompt": "the cat"}] * 7 + [{"prompt": "lamp " * 99 + "Assistant:"}]
    )
    tiny.run(
        "rlhf",
        **flags | {"max_answer_seq_len": 7, "data_path": data, "max_steps": 1},
        save_rollouts=True,
        output_dir=tmp_path / "out",
    )
    longest = max((row["prompt"] for row in tiny.read_jsonl(tmp_path / "out/rollouts.jsonl")), key=len)
    assert longest.endswith("lamp Assistant:") and "1 cut to --max_prompt_seq_len 16" in capsys.readouterr().out


def test_an_immediate_eos_is_a_one_token_answer_and_a_conflicting_config_is_reported(tmp_path, rlhf):
    def always_eos(model):
        model.base_model.final_layer_norm.bias.fill_(5)
        model.get_output_embeddings().weight[0] += 5

    actor = tiny.language_model(tmp_path / "a", edit=always_eos, eos_token_id=7)
    tiny.run("rlhf", **rlhf | {"actor_model_name_or_path": actor}, output_dir=tmp_path / "out")
    assert tiny.metrics(tmp_path / "out", "answer_len") == [1, 1] and tiny.metrics(
        tmp_path / "out", "skipped_updates"
    ) == [0, 0]
    assert any("eos_token_id 7, but the tokenizer's EOS is 0" in warning for warning in log.warnings)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out/actor").generation_config.eos_token_id == 0


def test_stop_strings_end_answers_and_unfinished_ones_are_penalised(tmp_path, rlhf, function):
    flags = {
        "critic_model_name_or_path": None,
        "reward_function": function("return [0] * len(answers)"),
        "max_answer_seq_len": 20,
    }
    flags |= {
        "actor_model_name_or_path": tiny.language_model(tmp_path / "a"),
        "max_steps": 1,
        "gradient_accumulation_steps": 4,
    }
    tiny.run(
        "rlhf",
        **rlhf | flags,
        stop_strings=["e", "\\n"],
        missing_eos_penalty=3,
        save_rollouts=True,
        output_dir=tmp_path / "out",
    )
    answers, (row,) = (
        [r["answer"] for r in tiny.read_jsonl(tmp_path / "out/rollouts.jsonl")],
        tiny.metrics(tmp_path / "out"),
    )
    assert all(len(re.split("[e\n]", answer, maxsplit=1)[-1]) < 9 for answer in answers if re.search("[e\n]", answer))
    assert 0.3 < row["stopped_share"] < 1 and row["answer_len"] < 18
    assert -3 < tiny.weights(tmp_path / "out/critic")["bias"] < -0.3


def test_critic_warmup_target_kl_and_evaluation(tmp_path, rlhf, actor):
    tiny.run("rlhf", **rlhf, critic_warmup_steps=2, output_dir=tmp_path / "warm")
    tiny.assert_same_weights(tmp_path / "warm/actor", actor)
    assert tiny.metrics(tmp_path / "warm", "critic_loss")[0] > 0
    tiny.run("rlhf", **rlhf | {"max_steps": 3}, target_kl=100, eval_steps=2, output_dir=tmp_path / "adaptive")
    rows = tiny.metrics(tmp_path / "adaptive")
    assert [row["kl_ctl"] for row in rows] == pytest.approx([0.1, 0.09, 0.081])
    assert ["eval_reward" in row for row in rows] == [False, True, True] and abs(rows[0]["start_eval_kl"]) < 1e-5


@pytest.mark.parametrize(
    ("warning", "body", "flags"),
    [
        ("reward is constant", "return [1] * len(answers)", {}),
        ("scores are clipped", "return [-30 - len(a) for a in answers]", {"clip_reward_value": 5}),
        (
            "answers are identical",
            "return [len(p) for p in prompts]",
            {"greedy": True, "max_prompt_seq_len": 1, "prompt_template": "{prompt} cat"},
        ),
        ("never stop", "return [len(a) for a in answers]", {"eos_token": "~", "max_answer_seq_len": 1}),
        (
            "KL is running away",
            "return [len(a) for a in answers]",
            {"actor_learning_rate": 0.3, "max_steps": 5, "max_answer_seq_len": 20, "eos_token": "~"},
        ),
        ("large gap", "return [len(a) for a in answers]", {}),
    ],
)
def test_each_warning_fires_once_when_provoked(rlhf, function, capsys, monkeypatch, warning, body, flags):
    if warning == "large gap":  # a sampler that has drifted from the trainer, as rounding makes it on real models
        from dschat.utils.rollout.sampling import Sampling

        draw = Sampling.draw
        monkeypatch.setattr(Sampling, "draw", lambda self, logits, *rest: draw(self, logits * 1.5, *rest))
    tiny.run(
        "rlhf", **rlhf | {"critic_model_name_or_path": None, "max_steps": 4} | flags, reward_function=function(body)
    )
    (line,) = [line for line in capsys.readouterr().out.splitlines() if warning in line]
    assert line.startswith("Warning: ") and "--" in line


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_non_finite_reward_skips_its_update_and_repeats_stop_the_run(tmp_path, rlhf, function, dtype):
    rlhf = rlhf | {"dtype": dtype}
    once = function("return [float('inf') if len(calls) == 2 else 0] * len(answers)")
    tiny.run("rlhf", **rlhf | {"max_steps": 1}, reward_function=once, output_dir=tmp_path / "one")
    tiny.run("rlhf", **rlhf, reward_function=once, output_dir=tmp_path / "two")
    tiny.run("rlhf", **rlhf | {"max_steps": 4}, reward_function=once, output_dir=tmp_path / "four")
    assert tiny.metrics(tmp_path / "four", "skipped_updates") == [0, 1, 1, 1]
    for role in ("actor", "critic"):
        tiny.assert_same_weights(tmp_path / "one" / role, tmp_path / "two" / role)
    with pytest.raises(RunError, match="5 updates in a row had a non-finite"):
        tiny.run(
            "rlhf",
            **rlhf | {"max_steps": 9},
            reward_function=function("return [float('inf')] * len(answers)", "inf"),
            output_dir=tmp_path / "all",
        )
    assert not (tmp_path / "all/actor").exists()


def test_a_korean_users_command_line_for_the_original_runs_unchanged(tmp_path, common):
    """Polyglot-ko with LoRA, a GPT-2 reward model with another tokenizer, and a folder of Korean rows."""
    (tmp_path / "data").mkdir()
    rows = [
        {"question": f"{n}번 질문: " + "얼음은 왜 물에 뜨나요? " * 4, "answer": "밀도가 낮아서요."} for n in range(40)
    ]
    (tmp_path / "data/qa.json").write_text(json.dumps(rows, ensure_ascii=False, indent=2), encoding="utf-8")
    flags = """--data_split 2,4,4 --num_padding_at_beginning 1 --per_device_generation_batch_size 8
        --per_device_training_batch_size 8 --generation_batches 1 --ppo_epochs 1 --max_answer_seq_len 256
        --max_prompt_seq_len 256 --actor_learning_rate 5e-4 --critic_learning_rate 5e-6 --num_train_epochs 1
        --lr_scheduler_type cosine --gradient_accumulation_steps 16 --num_warmup_steps 100 --deepspeed --seed 1234
        --actor_zero_stage 0 --critic_zero_stage 0 --actor_lora_dim 128 --actor_gradient_checkpointing
        --critic_gradient_checkpointing --actor_dropout 0.0 --enable_hybrid_engine"""
    models = {"actor_model_name_or_path": tiny.language_model(tmp_path / "a", max_position_embeddings=512)}
    models["critic_model_name_or_path"] = tiny.FIXTURES / "checkpoints/reward_gpt2"
    tiny.run(
        "rlhf",
        *flags.split(),
        **models,
        data_path=tmp_path / "data",
        data_output_path=common["data_output_path"],
        output_dir=tmp_path / "out",
    )
    (row,) = tiny.metrics(tmp_path / "out")
    assert row["reward_texts_cut"] == 16 and any("warm-up of 100 updates" in warning for warning in log.warnings)
    assert tiny.weights(tmp_path / "out/actor").keys() == tiny.weights(tmp_path / "a").keys()


def test_grpo_learns_a_sparse_reward_at_the_default_kl_weight_as_it_does_with_none(tmp_path, rlhf, function):
    """Most groups have equal scores, where the KL's noise must not be scaled up into an advantage."""
    flags = rlhf | {
        "actor_model_name_or_path": tiny.language_model(tmp_path / "a", initializer_range=0.02, num_hidden_layers=1),
        "critic_model_name_or_path": None,
        "reward_function": function("return [float('~' in a or '^' in a or '|' in a) for a in answers]"),
        "advantage_estimator": "grpo", "samples_per_prompt": 4, "per_device_generation_batch_size": 16,
        "per_device_training_batch_size": 64, "max_answer_seq_len": 4, "actor_learning_rate": 1e-2, "max_steps": 14,
    }  # fmt: skip

    def gain(seed, kl_ctl):
        tiny.run("rlhf", **flags, seed=seed, kl_ctl=kl_ctl, output_dir=tmp_path / "out")
        rewards = tiny.metrics(tmp_path / "out", "reward")
        return fmean(rewards[-3:]) - fmean(rewards[:2])

    with_kl, without = (fmean(gain(seed, kl_ctl) for seed in range(3)) for kl_ctl in (None, 0))
    assert without > 0.2 and with_kl > 0.8 * without
