import math
import re

import models
import pytest
import tiny
import torch
from tiny import scores
from transformers import AutoModelForCausalLM, AutoTokenizer

from dschat.api import Trainer
from dschat.utils import log


@pytest.mark.parametrize("answer_only", [False, True])
def test_sft_loss_covers_the_real_eos_and_no_padding(tmp_path, supervised, actor, answer_only):
    rows, tokenizer, model = tiny.pairs(5), tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(actor)
    starts = [len(tokenizer.encode(row["prompt"])) if answer_only else 1 for row in rows]
    texts = [[*tokenizer.encode(row["prompt"] + row["chosen"]), 0] for row in rows]
    wanted = (
        -torch.cat([models.plain_logprobs(model, text, start) for text, start in zip(texts, starts, strict=True)])
        .mean()
        .item()
    )
    flags = supervised | {
        "data_path": tiny.write_jsonl(tmp_path / "d.jsonl", rows),
        "data_split": "1,0,0",
        "max_steps": None,
    }
    for length, tokens in ((32, None), (200, 12)):
        tiny.run(
            "sft",
            **flags | {"max_seq_len": length},
            micro_batch_tokens=tokens,
            answer_only_loss=answer_only,
            loss_on=None if answer_only else "all",
            output_dir=tmp_path / "out",
        )
        assert tiny.metrics(tmp_path / "out", "loss") == pytest.approx([wanted], abs=1e-4)


@pytest.mark.parametrize("family", ["opt", "gpt2"])  # a narrower output than its layers', and transposed weights
def test_steps_chain_each_on_the_last_ones_output(tmp_path, supervised, rlhf, family, capsys):
    start = tiny.language_model(tmp_path / "start", family, initializer_range=0.05)
    flags = supervised | {"max_steps": 15, "learning_rate": 5e-3, "gradient_checkpointing": True}
    tiny.run(
        "sft", **flags | {"model_name_or_path": start}, prompt_template="Q: {prompt}\\nA:", output_dir=tmp_path / "sft"
    )
    before, *_, after = map(float, re.findall(r"^ppl: (\S+), loss: \S+$", capsys.readouterr().out, re.M))
    assert after < before / 2

    lora = {
        "lora_dim": 4,
        "only_optimize_lora": True,
        "lora_learning_rate": 5e-3,
        "recompute_layers": 2,
        "max_steps": 25,
    }
    tiny.run(
        "reward",
        **flags | lora | {"model_name_or_path": tmp_path / "sft", "learning_rate": 2e-2},
        output_dir=tmp_path / "rm",
    )
    assert re.search("chosen_last_scores .* rejected_last_scores .* acc", capsys.readouterr().out)
    last, held_out = tiny.metrics(tmp_path / "rm")[-1], tiny.read_jsonl(supervised["eval_data_path"])
    found = scores(capsys, tmp_path / "rm", [f"Q: {row['prompt']}\nA:{row['chosen']}" for row in held_out])
    assert last["eval_acc"] > 0.8 and sum(found) / len(found) == pytest.approx(last["eval_chosen_score"], abs=1e-3)

    paths = {
        "actor_model_name_or_path": tmp_path / "sft",
        "critic_model_name_or_path": tmp_path / "rm",
        "max_prompt_seq_len": 32,
    }
    tiny.run("rlhf", **rlhf | paths, greedy=True, save_rollouts=True, output_dir=tmp_path / "ppo")
    rollouts = tiny.read_jsonl(tmp_path / "ppo/rollouts.jsonl")
    assert all(row["prompt"].startswith("Q: ") for row in rollouts) and (tmp_path / "ppo/critic/config.json").exists()
    found = scores(capsys, tmp_path / "rm", [row["prompt"] + row["answer"] for row in rollouts])
    assert found == pytest.approx([row["score"] for row in rollouts], abs=1e-3)


@pytest.mark.parametrize(
    "lora",
    [{}, {"lora_dim": 4, "only_optimize_lora": True, "lora_learning_rate": 2e-2, "offload_reference_model": True}],
)
def test_dpo_starts_at_log_2_and_learns(tmp_path, supervised, lora, capsys):
    tiny.run("dpo", **supervised | lora | {"max_steps": 12}, output_dir=tmp_path)
    rows = tiny.metrics(tmp_path)
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) and rows[-1]["eval_acc"] > 0.8
    assert re.search(r"^chosen: \S+, rejected: \S+, loss: \S+$", capsys.readouterr().out, re.M)


def test_a_last_short_update_is_applied_and_idle_settings_are_named(tmp_path, supervised, actor):
    flags = {"max_steps": None, "gradient_accumulation_steps": 100, "lora_dim": 2, "lora_learning_rate": 5e-4}
    tiny.run("sft", **supervised | flags, output_dir=tmp_path)
    assert tiny.metrics(tmp_path, "step") == [1]
    assert any("--learning_rate governs nothing" in warning for warning in log.warnings)
    changed = {
        name for name, tensor in tiny.weights(tmp_path).items() if not torch.equal(tensor, tiny.weights(actor)[name])
    }
    assert len(changed) == 8 and all(".layers." in name for name in changed)


def test_schedule_counts_updates_and_stage_0_in_bf16_steps_like_stage_1(tmp_path, supervised):
    flags = supervised | {
        "dtype": "bf16",
        "weight_decay": 0.5,
        "lr_scheduler_type": "linear",
        "warmup_ratio": 0.5,
        "max_steps": 4,
    }
    for stage in (0, 1):
        tiny.run("sft", **flags, zero_stage=stage, output_dir=tmp_path / str(stage))
    assert tiny.metrics(tmp_path / "0", "learning_rate") == pytest.approx([0, 5e-4, 1e-3, 5e-4])
    assert tiny.metrics(tmp_path / "0", "loss") == pytest.approx(tiny.metrics(tmp_path / "1", "loss"), abs=3e-3)


def test_an_added_end_token_is_learned_saved_and_grows_the_embeddings(tmp_path, supervised):
    start = tiny.language_model(tmp_path / "start", "opt", "tiny-opt", vocab_size=300, eos_token_id=2)
    tiny.run("sft", **supervised | {"model_name_or_path": start}, add_eot_token=True, output_dir=tmp_path / "out")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert (
        tokenizer.encode("<|endoftext|>") == [2, 300]
        and tokenizer.eos_token_id == model.generation_config.eos_token_id == 300
    )
    assert (
        model.config.vocab_size == 304 and model.get_output_embeddings().weight is model.get_input_embeddings().weight
    )


def test_chat_and_the_evaluation_scripts(tmp_path, supervised, actor, reward, capsys, monkeypatch):
    from dschat.step1_supervised_finetuning import prompt_eval
    from dschat.step2_reward_model import rw_eval

    tiny.run(
        "sft",
        **supervised | {"max_steps": 20, "learning_rate": 1e-2},
        prompt_template="Q: {prompt} A:",
        output_dir=tmp_path,
    )
    typed = iter(["the cat", "", "clear", "a lamp", "quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    tiny.run("chat", path=tmp_path, max_new_tokens=9)
    out = capsys.readouterr().out
    assert "Prompts look like 'Q: ... A:'" in out and len(re.findall("^Assistant: .*red$", out, re.M)) == 2
    prompt_eval.main(
        tiny.argv(model_name_or_path_baseline=actor, model_name_or_path_finetune=tmp_path, max_new_tokens=4)
    )
    assert capsys.readouterr().out.count("Q: Why does ice float? A:") == 2
    rw_eval.main(["--model_name_or_path", reward])
    assert len(re.findall(r"_ans score: -?\d", capsys.readouterr().out)) == 4


def test_host_reads_in_a_bf16_update_grow_with_neither_layers_nor_micro_batches(tmp_path, supervised, monkeypatch):
    reads = []

    def counted(method):
        def call(*arguments):
            with models.Operations() as operations:
                result = method(*arguments)
            reads.append(operations.names.count("_local_scalar_dense"))
            return result

        return call

    for name in ("forward_backward", "optim_step"):
        monkeypatch.setattr(Trainer, name, counted(getattr(Trainer, name)))
    for layers, tokens in ((1, 4096), (3, 32)):
        folder = tiny.language_model(tmp_path / str(layers), num_hidden_layers=layers)
        flags = {"model_name_or_path": folder, "dtype": "bf16", "max_steps": 1, "micro_batch_tokens": tokens}
        tiny.run("sft", **supervised | flags)
    assert reads[:2] == reads[2:] and sum(reads[:2]) < 20
