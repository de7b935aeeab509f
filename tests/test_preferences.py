"""The preference losses beside TRL's, the rows that KTO reads, and the answers from before and after."""

import json
import math

import datasets
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from dschat.api import TrainerConfig, load_trainer
from dschat.step1_supervised_finetuning.main import SFTConfig
from dschat.step1_supervised_finetuning.main import read_inputs as sft_inputs
from dschat.step2_dpo_finetuning import main as dpo
from dschat.step2_dpo_finetuning.flags import DPOConfig
from dschat.tools.plan import plan_for
from dschat.utils import log
from dschat.utils.errors import UserError

# The answers of a pair start alike, which cancels out of DPO alone.
PAIRS = [row | {name: f" the cat{row[name]}" for name in ("chosen", "rejected")} for row in tiny.pairs(6)]
THUMBS = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n < 2} for n, row in enumerate(PAIRS)]
# Ours, and TRL's.
SETTINGS = {
    "dpo": ({}, {}),
    "normalized": ({"preference_loss": "normalized"}, {"loss_type": ["sigmoid_norm"], "beta": 5}),
    "ipo": ({"preference_loss": "ipo"}, {"loss_type": ["ipo"]}),
    "sft": ({"sft_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    "simpo": (
        {"preference_loss": "simpo", "label_smoothing": 0.1},
        {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "label_smoothing": 0.1},
    ),
    "kto": ({"preference_loss": "kto"}, {"desirable_weight": 2}),
}


def rows_read(file, actor, **flags):
    config = DPOConfig.parse(tiny.argv(model_name_or_path=actor, data_path=file, hold_out="none", **flags))
    rows, _ = dpo.read_inputs(config).data(()).rows(config.max_seq_len)
    return config, [rows[index] for index in range(len(rows))]


def trl_loss(name, policy, reference, folder):
    """With each row's tokens, in the order in which TRL has taken them."""
    trl = pytest.importorskip("trl")
    from trl.experimental import cpo

    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    settings = {"output_dir": folder, "use_cpu": True, "bf16": False, "report_to": [], "per_device_train_batch_size": 6}
    settings |= SETTINGS[name][1] | {"gradient_checkpointing": False}
    rows = datasets.Dataset.from_list(THUMBS if name == "kto" else PAIRS)
    model, start = (AutoModelForCausalLM.from_pretrained(path) for path in (policy, reference))
    parts = {"train_dataset": rows, "processing_class": tokenizer}
    if name == "simpo":
        tokenizer.bos_token = None
        trainer = cpo.CPOTrainer(model, args=cpo.CPOConfig(**settings, remove_unused_columns=False), **parts)
    elif name == "kto":
        trainer = trl.KTOTrainer(model, start, args=trl.KTOConfig(**settings), **parts)
    else:
        trainer = trl.DPOTrainer(model, start, args=trl.DPOConfig(**settings), **parts)
    batch = trainer.data_collator(list(trainer.train_dataset))
    with torch.no_grad():
        loss = trainer.compute_loss(trainer.model.eval(), batch).item()
    return loss, [row["prompt_ids"] + row["completion_ids"] for row in trainer.train_dataset if name == "kto"]


@pytest.mark.parametrize("name", SETTINGS)
def test_each_loss_is_trls(tmp_path, name):
    actor = tiny.language_model(tmp_path / "actor", vocab_size=len(tiny.tokenizer()))
    reference = tiny.language_model(tmp_path / "reference", vocab_size=len(tiny.tokenizer()), initializer_range=0.3)
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", THUMBS if name == "kto" else PAIRS)
    config, rows = rows_read(file, actor, max_seq_len=64, **SETTINGS[name][0])
    trainer = load_trainer(actor, TrainerConfig(max_prompt_seq_len=32, max_answer_seq_len=32))
    if config.has_reference:
        trainer.reference = load_trainer(reference, TrainerConfig(max_prompt_seq_len=32, max_answer_seq_len=32))
    wanted, order = trl_loss(name, actor, reference, tmp_path)
    if order:
        rows.sort(key=lambda row: order.index(row.tokens))
    kl = dpo.estimate_kl(trainer, rows, config) if name == "kto" else 0
    weights = config.kto_weights(good_rows=2, bad_rows=4)
    means = trainer.evaluate(dpo.to_data(trainer, rows, kl), lambda batch: dpo.compute_losses(batch, config, weights))
    assert means["loss"] + means.get("sft_loss", 0) == pytest.approx(wanted, 1e-4)
    assert kl > 1 or name != "kto"


def test_simpo_plans_and_loads_no_reference(tmp_path, supervised, capsys):
    tiny.run("dpo", **supervised, preference_loss="simpo", output_dir=tmp_path)
    assert "reference" not in capsys.readouterr().out
    plan = plan_for(["dpo", "--model_name_or_path", "Qwen/Qwen3-8B", "--preference_loss", "simpo", "--gpus", "8"])
    assert list(plan.as_json()["placement"]) == ["model"]


@pytest.mark.parametrize(
    "column, good, bad, none",
    [
        ("label", True, False, None),
        ("kto_tag", "TRUE", "false", ""),
        ("Thumbs", "Thumbs Up", "thumbs-down", "none"),
        ("feedback", "👍🏽", "👎️", "neutral"),
        ("feedback", "thumbsUp", "thumbsDown", None),
        ("rating", 1, -1, 0),
        ("rating", 1.0, 0.0, math.nan),
        ("vote", "positive", "negative", "N/A"),
        ("liked", "yes", "no", " "),
    ],
)
def test_thumbs_are_read_in_their_usual_spellings_and_unrated_rows_are_dropped(
    tmp_path, actor, column, good, bad, none
):
    rows = [{"question": "the cat", "response": " red", column: label} for label in (good, none, bad, bad)]
    _, read = rows_read(tiny.write_jsonl(tmp_path / "rows.jsonl", rows), actor, preference_loss="kto")
    assert [row.is_good for row in read] == [True, False, False]
    config = SFTConfig.parse(tiny.argv(model_name_or_path=actor, data_path=tmp_path / "rows.jsonl"))
    assert len(sft_inputs(config).data(()).rows(99)[0]) == (1 if none == 0 else 2)  # `sft` drops the bad ones
    with pytest.raises(UserError, match="--preference_loss kto"):
        rows_read(tmp_path / "rows.jsonl", actor)


@pytest.mark.parametrize(
    "columns, flags, message",
    [
        ({}, {"preference_loss": "kto"}, "no field that marks answers as good or bad, and no pairs"),
        ({"rating": 4}, {"preference_loss": "kto"}, "'rating' must mark each answer as good or bad, but holds '4'"),
        ({"label": 1, "thumbs": "up"}, {"preference_loss": "kto"}, "both 'label' and 'thumbs'"),
        ({"thumbs": "up"}, {}, "Learn from those with: dschat dpo --preference_loss kto"),
        ({}, {"preference_loss": "ipo", "label_smoothing": 0.1}, "--label_smoothing is for .* not ipo"),
    ],
)
def test_what_a_loss_cannot_use_is_refused(tmp_path, actor, columns, flags, message):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the cat", "answer": " red"} | columns])
    with pytest.raises(UserError, match=message):
        rows_read(file, actor, **flags)


@pytest.mark.parametrize("good_share", [0.05, 0.95])
def test_kto_learns_both_kinds_from_unbalanced_thumbs_in_bf16(tmp_path, supervised, good_share, capsys):
    rows = [
        {
            "prompt": row["prompt"],
            "answer": row["chosen" if n < 200 * good_share else "rejected"],
            "label": n < 200 * good_share,
        }
        for n, row in enumerate(tiny.pairs(200))
    ]
    flags = {"data_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "data_split": None, "dtype": "bf16"}
    flags |= {"per_device_train_batch_size": 32, "max_steps": 14, "preference_loss": "kto"}
    tiny.run("dpo", **supervised | flags, output_dir=tmp_path)
    last = tiny.metrics(tmp_path)[-1]
    assert last["eval_chosen_score"] > last["eval_rejected_score"] + 0.3
    assert " 19" in next(line for line in capsys.readouterr().out.splitlines() if "KTO has" in line).replace("190", "")


def test_a_run_cannot_resume_with_other_thumbs(tmp_path, supervised):
    flags = supervised | {"data_split": None, "preference_loss": "kto", "output_dir": tmp_path / "out"}
    flags["data_path"] = tiny.write_jsonl(tmp_path / "rows.jsonl", THUMBS)
    tiny.run("dpo", **flags)
    tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"label": True} for row in THUMBS])
    with pytest.raises(UserError, match="the data in --data_path is not what that run used"):
        tiny.run("dpo", **flags | {"max_steps": 3}, resume=True)
    tiny.run("dpo", **flags | {"output_dir": tmp_path / "good"})
    assert any("All answers are good" in warning for warning in log.warnings)


@pytest.mark.parametrize("command, more", [("sft", {"loss_on": "all"}), ("dpo", {"lora_dim": 2, "dtype": "bf16"})])
def test_the_report_shows_answers_from_before_and_after_and_they_change_no_weight(
    tmp_path, supervised, actor, command, more
):
    flags = supervised | more | {"learning_rate": 1e-2, "max_steps": 4}
    tiny.run(command, **flags, output_dir=tmp_path / "plain")
    for steps in (2, 4):
        tiny.run(command, **flags | {"max_steps": steps}, save_rollouts=True, resume=True, output_dir=tmp_path / "out")
    tiny.assert_same_weights(tmp_path / "plain", tmp_path / "out")
    assert "late_answers" not in json.loads((tmp_path / "plain/run.json").read_bytes())

    summary, tokenizer = json.loads((tmp_path / "out/run.json").read_bytes()), tiny.tokenizer()
    early, late = summary["early_answers"], summary["late_answers"]
    assert [row["prompt"] for row in early] == [row["prompt"] for row in tiny.pairs(6, seed=1)]
    assert [row["answer"] for row in early] != [row["answer"] for row in late]
    for folder, rows in ((actor, early), (tmp_path / "out", late)) if command == "sft" else ():
        prompt = torch.tensor([tokenizer.encode(rows[0]["prompt"])])
        said = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, do_sample=False, max_new_tokens=128)
        assert tokenizer.decode(said[0], skip_special_tokens=True) == rows[0]["prompt"] + rows[0]["answer"]
    tiny.run("report", tmp_path / "out")
    assert "Before training<th>Late: update 4" in (tmp_path / "out/report.html").read_text()
