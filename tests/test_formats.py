"""The format and the stop ids from step to step: saved, followed, and read by each model in its own way."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import chats
import peft
import pytest
import tiny
import torch
from chats import prompt_ids, say
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from dschat.tools.speaker import Speaker
from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.model.files.loading import load_frozen
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.spec import ModelSpec

ROOMY = {"max_prompt_seq_len": 96, "max_steps": 1, "save_rollouts": True}


def speaker(folder):
    return Speaker(ModelSource(str(folder), "--path"))


def rollouts(folder, flags):
    tiny.run("rlhf", **flags, output_dir=folder)
    return tiny.read_jsonl(folder / "rollouts.jsonl")


def scored(capsys, folder, prompt, answer):
    capsys.readouterr()
    tiny.run("score", f"--prompt={prompt}", f"--answer={answer}", model_name_or_path=folder)
    return float(capsys.readouterr().out)


@pytest.fixture(scope="module")
def one_prompt(store):
    rows = [{"prompt": "the cat", "chosen": "red", "rejected": "lamp"}] * 16
    return dict.fromkeys(("data_path", "eval_data_path"), tiny.write_jsonl(store / "one prompt.jsonl", rows))


@pytest.fixture(scope="module")
def tuned(store, supervised, one_prompt):
    """A Gemma-style model, whose turns do not end on its EOS, after step 1 in a format that flags gave it."""
    start = chats.model(store / "gemma-style", "gemma", initializer_range=0.02)
    GenerationConfig(eos_token_id=[0, 302], do_sample=True, temperature=0.6, top_p=0.9).save_pretrained(start)
    flags = {"model_name_or_path": start, "max_seq_len": 96, "max_steps": 25, "learning_rate": 2e-2, "save_steps": 25}
    flags |= {"prompt_format": "chat", "system_prompt": "be small", "prompt_template": "Q: {prompt}"}
    tiny.run("sft", **supervised | one_prompt | flags, loss_on="assistant", output_dir=store / "tuned")
    return store / "tuned"


def test_the_next_steps_and_chat_follow_the_saved_format_and_stop_where_the_model_does(
    tmp_path, tuned, supervised, rlhf, one_prompt, capsys
):
    tokenizer = AutoTokenizer.from_pretrained(tuned)
    wanted = prompt_ids(tokenizer, say("the cat"))
    assert "be small" in tokenizer.decode(wanted) and "Q: the cat" in tokenizer.decode(wanted)
    later = supervised | one_prompt | {"max_seq_len": 96, "model_name_or_path": tuned, "learning_rate": 1e-5}
    tiny.run("dpo", **later, output_dir=tmp_path / "dpo")
    tiny.run("reward", **later, output_dir=tmp_path / "reward")
    assert capsys.readouterr().out.count(repr(tokenizer.decode(wanted) + "red")[:-1]) == 2
    paths = {"actor_model_name_or_path": tmp_path / "dpo", "critic_model_name_or_path": tmp_path / "reward"}
    (row, *_) = rollouts(
        tmp_path / "rl", rlhf | one_prompt | ROOMY | paths | {"greedy": True, "actor_learning_rate": 1e-5}
    )
    assert (row["prompt"], row["answer"]) == (tokenizer.decode(wanted), "red")
    assert row["score"] == pytest.approx(tiny.metrics(tmp_path / "reward")[-1]["eval_chosen_score"], abs=1e-4)
    assert row["score"] == pytest.approx(scored(capsys, tmp_path / "reward", "the cat", "red"), abs=1e-4)

    tiny.run("export", tuned, output_dir=tmp_path / "exported")
    for folder in (tmp_path / "rl/actor", tmp_path / "exported"):
        own = speaker(folder)
        assert own.tokens(own._example([], "the cat"), 9) == wanted and own.reply([], "the cat", 9) == "red"
        plain = AutoModelForCausalLM.from_pretrained(folder)
        settings = plain.generation_config
        assert (settings.eos_token_id, settings.temperature, settings.top_p) == ([0, 302], 0.6, 0.9)
        answer = plain.generate(torch.tensor([wanted]), max_new_tokens=9, do_sample=False)[0, len(wanted) :]
        assert tokenizer.decode(answer) == "red<|eot|>"


def test_chat_uses_no_template_that_the_model_was_trained_without_and_old_folders_keep_theirs(tmp_path, supervised):
    start = chats.model(tmp_path / "start", "gemma")
    tiny.run("sft", **supervised | {"model_name_or_path": start}, prompt_format="plain", output_dir=tmp_path / "out")
    assert speaker(tmp_path / "out").prompt([], "cat") == "cat" and "<|head|>" in speaker(start).prompt([], "cat")
    config = json.loads((tmp_path / "out/config.json").read_text())
    config["dschat"] = {"prompt_template": None, "plain_prompts": True}  # all that release 0.1 saved
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    assert speaker(tmp_path / "out").prompt([], "cat") == speaker(start).prompt([], "cat")


@pytest.mark.parametrize("row", [{"messages": say("cat", "red")}, {"system": "the", "prompt": "cat", "answer": "red"}])
def test_a_checkpoint_of_release_01_resumes_though_its_rows_are_read_better_now(tmp_path, supervised, row):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [row] * 16)
    flags = supervised | {"model_name_or_path": chats.model(tmp_path / "start", "gemma"), "data_path": data}
    flags |= {"save_steps": 1, "resume": True, "hold_out": "original", "output_dir": tmp_path / "out"}
    tiny.run("sft", **flags | {"max_steps": 1})
    file = tmp_path / "out/checkpoints/step-1/checkpoint.json"
    manifest = json.loads(file.read_text()) | {"format_version": 1}  # which has no checksum
    manifest["identity"]["the data in --data_path"] = "of other text"
    file.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="the data in --data_path"):
        tiny.run("sft", **flags)
    del manifest["flags"]["hold_out"]
    file.write_text(json.dumps({name: value for name, value in manifest.items() if name != "has_chats"}))
    tiny.run("sft", **flags)
    assert tiny.metrics(tmp_path / "out", "step") == [1, 2] and "cannot be compared" in " ".join(log.warnings)


def test_a_checkpoint_of_release_01_resumes_on_any_data_that_has_not_been_touched(tmp_path, supervised):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.pairs(16))
    flags = supervised | {"data_path": tmp_path / "d.jsonl", "save_steps": 1, "resume": True, "hold_out": "original"}
    tiny.run("sft", **flags | {"max_steps": 1}, output_dir=tmp_path / "out")
    file = tmp_path / "out/checkpoints/step-1/checkpoint.json"
    manifest = {name: value for name, value in json.loads(file.read_text()).items() if name != "has_chats"}
    manifest["identity"]["the data in --data_path"] = "as release 0.1 read it"
    del manifest["flags"]["hold_out"]
    file.write_text(json.dumps(manifest | {"format_version": 1}))
    for change, age in (({"prompt_template": "Q: {prompt}"}, 9), ({}, -9), ({}, 9)):
        os.utime(data, (0, file.stat().st_mtime - age))
        with pytest.raises(UserError, match="the data in") if change or age < 0 else nullcontext():
            tiny.run("sft", **flags | change, output_dir=tmp_path / "out")
    assert tiny.metrics(tmp_path / "out", "step") == [1, 2] and "cannot be compared" in " ".join(log.warnings)


def test_a_reward_model_that_was_trained_on_chats_scores_a_text_prompt_as_a_chat(tmp_path, supervised, capsys):
    row = {"chosen": say("cat", "red"), "rejected": say("cat", "blue")}
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [row] * 16)
    flags = supervised | {"model_name_or_path": chats.model(tmp_path / "start", "gemma"), "data_path": data}
    tiny.run("reward", **flags | {"eval_data_path": data}, output_dir=tmp_path / "out")
    wanted = tiny.metrics(tmp_path / "out")[-1]["eval_chosen_score"]
    assert scored(capsys, tmp_path / "out", "cat", "red") == pytest.approx(wanted, abs=1e-4)


def test_a_reward_model_with_another_format_reads_the_row_as_it_was_trained(
    tmp_path, tuned, supervised, rlhf, one_prompt, capsys
):
    flags = supervised | one_prompt | {"model_name_or_path": chats.model(tmp_path / "base", None)}
    tiny.run("reward", **flags, prompt_template="{prompt} is ", output_dir=tmp_path / "reward")
    paths = {"actor_model_name_or_path": tuned, "critic_model_name_or_path": tmp_path / "reward", "greedy": True}
    (row, *_) = rollouts(tmp_path / "rl", rlhf | one_prompt | ROOMY | paths)
    assert row["score"] == pytest.approx(tiny.metrics(tmp_path / "reward")[-1]["eval_chosen_score"], abs=1e-4)
    assert "reads that example as: 'the cat is ...'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("template", "vocabulary", "padding"), [("qwen", "sentencepiece", 0), ("llama", "tiny-neox", 302)]
)
def test_a_classifier_reads_the_chat_in_its_own_template_where_transformers_reads_it(
    tmp_path, tuned, rlhf, one_prompt, capsys, template, vocabulary, padding
):
    config, tokenizer = tiny.config("llama", num_labels=1, pad_token_id=padding), chats.tokenizer(template, vocabulary)
    classifier = AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path / "r"), tokenizer.save_pretrained(tmp_path / "r")
    paths = {"actor_model_name_or_path": tuned, "critic_model_name_or_path": tmp_path / "r", "greedy": True}
    (row, *_) = rollouts(tmp_path / "rl", rlhf | one_prompt | ROOMY | paths)
    ids = tokenizer.apply_chat_template(say("the cat", "red"), return_dict=True, return_tensors="pt")["input_ids"]
    wanted = classifier(ids).logits.item()
    assert (row["score"], scored(capsys, tmp_path / "r", "the cat", "red")) == pytest.approx((wanted, wanted), abs=1e-4)


@pytest.mark.parametrize(("family", "template"), [("opt", None), ("gpt_neox", "gemma"), ("llama", "qwen")])
def test_an_exported_classifier_scores_in_transformers_as_we_do(tmp_path, supervised, capsys, family, template):
    flags = {"model_name_or_path": chats.model(tmp_path / "start", template, family=family), "max_seq_len": 96}
    flags |= {"prompt_format": template and "chat", "lora_dim": 2, "lora_learning_rate": 0.05, "save_steps": 2}
    tiny.run("reward", **supervised | flags, output_dir=tmp_path / "ours")
    wanted = [scored(capsys, tmp_path / "ours", "the cat", answer) for answer in (" red", " no idea")]
    for source in ("ours", "ours/checkpoints/step-2"):
        tiny.run("export", tmp_path / source, as_classifier=True, output_dir=tmp_path / "theirs")
        model, report = AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "theirs", output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "theirs")
        texts = ["the cat red", "the cat no idea<|endoftext|>"]
        if template:
            texts = tokenizer.apply_chat_template([say("the cat", " red"), say("the cat", " no idea")], tokenize=False)
        found = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()
        assert found == pytest.approx(wanted, abs=1e-4) and not any(report.values())
        assert scored(capsys, tmp_path / "theirs", "the cat", " red") == pytest.approx(wanted[0], abs=1e-4)
    with pytest.raises(UserError, match="needs a reward model"):
        tiny.run("export", tmp_path / "start", as_classifier=True, output_dir=tmp_path / "no")


def test_rollouts_and_chat_stop_at_every_listed_id(tmp_path, rlhf):
    def always_seven(model):
        model.base_model.final_layer_norm.bias.fill_(5)
        model.get_output_embeddings().weight[7] += 5

    actor = tiny.language_model(tmp_path / "a", edit=always_seven, eos_token_id=[0, 7])
    rows = rollouts(tmp_path / "out", rlhf | ROOMY | {"actor_model_name_or_path": actor})
    assert {row["answer"] for row in rows} == {""} and tiny.metrics(tmp_path / "out", "answer_len") == [1]
    assert speaker(tmp_path / "out/actor").reply([], "cat", 5) == ""


@pytest.mark.parametrize("is_tied", [False, True])
def test_adapters_alone_learn_an_added_end_token(tmp_path, supervised, one_prompt, is_tied):
    start = tiny.language_model(tmp_path / "start", vocab_size=300, tie_word_embeddings=is_tied)
    flags = {"model_name_or_path": start, "lora_dim": 4, "lora_learning_rate": 5e-2, "max_steps": 40}
    flags |= {"only_optimize_lora": True, "add_eot_token": True, "eot_token": "<|end|>"}
    tiny.run("sft", **supervised | one_prompt | flags, output_dir=tmp_path / "out")
    ids = torch.tensor([tiny.tokenizer().encode("the cat\nred")])
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        speaker(tmp_path / "out/adapter").predictor.model.module.model,
    ):
        assert model(ids).logits[0, -1].softmax(0)[300] > 0.9


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "norm"]},
        {"target_modules": ["v_proj", "lm_head"]},
        {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 5}, "layers_to_transform": [1]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_tied_model_gives_pefts_logits_also_once_saved_again(tmp_path, supervised, settings):
    base = tiny.language_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)
    trained, ids = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config), torch.tensor([[5, 6, 7]])
    for parameter in (parameter for parameter in trained.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    trained.save_pretrained(tmp_path / "adapter")
    still = {"lora_dim": 2, "only_optimize_lora": True, "lora_learning_rate": 0, "max_steps": 1}
    tiny.run("sft", **supervised | still | {"model_name_or_path": tmp_path / "adapter"}, output_dir=tmp_path / "out")
    for model in (
        load_frozen(
            ModelSpec("model", ModelSource(str(tmp_path / "adapter"), ""), "language"), torch.float32, tiny.CPU
        ).model,
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "out/adapter"),
    ):
        torch.testing.assert_close(model(ids).logits, trained(ids).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_of_a_kind_that_we_do_not_apply_is_refused_by_name(tmp_path, actor):
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(actor), peft.LoraConfig(r=2)).save_pretrained(
        tmp_path / "a"
    )
    settings = json.loads(Path(tmp_path, "a/adapter_config.json").read_text())
    for name, value in {
        "init_lora_weights": "pissa",
        "use_dora": True,
        "alora_invocation_tokens": [5],
        "layer_replication": [[0, 2], [1, 2]],
        "trainable_token_indices": [5],
        "a_later_invention": True,
    }.items():
        folder = shutil.copytree(tmp_path / "a", tmp_path / name)
        (folder / "adapter_config.json").write_text(json.dumps(settings | {name: value}))
        with pytest.raises(UserError, match=f"{name}.*Merge it with peft"):
            speaker(folder)
