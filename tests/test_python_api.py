"""Scripts of the kind that people write against DeepSpeed-Chat's names."""

import re
from argparse import Namespace

import models
import oracle
import own_loops
import pytest
import tiny
import torch
from own_loops import ds
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from dschat.utils import log


@pytest.fixture
def loop(tmp_path, actor, reward, common):
    def start(trainer_class=ds.DeepSpeedPPOTrainer, **flags):
        args = Namespace(
            max_prompt_seq_len=16, max_answer_seq_len=8, actor_learning_rate=1e-3, num_warmup_steps=0, seed=None
        )
        vars(args).update(output_dir=str(tmp_path), dtype="fp32", **flags)
        tokenizer = ds.load_hf_tokenizer(actor, fast_tokenizer=True)
        data, _ = ds.create_prompt_dataset(
            -1, [common["data_path"]], "2,4,4", common["data_output_path"], 3, 1234, tokenizer, 16
        )
        batch = ds.to_device(next(iter(DataLoader(data, batch_size=8, collate_fn=ds.DataCollatorRLHF(16, 1)))), "cpu")
        engine = ds.DeepSpeedRLHFEngine(
            actor_model_name_or_path=actor,
            critic_model_name_or_path=reward,
            tokenizer=tokenizer,
            num_total_iters=9,
            args=args,
        )
        return trainer_class(engine, args), (batch["prompt"], batch["prompt_att_mask"])

    return start


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.module.parameters()])


def test_experience_is_the_originals_padded_mapping(loop, actor):
    trainer, batch = loop()
    experience, plain = trainer.generate_experience(*batch, 0), AutoModelForCausalLM.from_pretrained(actor)
    assert set(experience) == {"prompts", "logprobs", "ref_logprobs", "value", "rewards", "input_ids", "attention_mask"}
    ids, mask = experience["input_ids"], experience["attention_mask"].bool()
    assert torch.equal(ids[:, :16], batch[0]) and not mask[:, 0].all() and not mask[:, -1].all()
    assert experience["logprobs"].shape == experience["value"].shape == (8, ids.shape[1] - 1)
    for row in range(8):
        logits = plain(ids[row][mask[row]][None]).logits[0, :-1, :300].log_softmax(-1)
        wanted = logits.gather(1, ids[row][mask[row]][1:, None])[-mask[row, 16:].sum() :, 0]
        torch.testing.assert_close(experience["logprobs"][row, 15:][mask[row, 16:]], wanted, atol=1e-4, rtol=1e-4)


def test_updates_wait_for_accumulation_and_edited_rewards_count(loop):
    trainer, batch = loop(gradient_accumulation_steps=2)
    experience, start = trainer.generate_experience(*batch, 0), flat(trainer.actor_model)
    queued = trainer.train_rlhf(experience)
    assert torch.equal(flat(trainer.actor_model), start)
    torch.testing.assert_close(trainer.train_rlhf(experience), queued)
    assert not torch.equal(flat(trainer.actor_model), start)
    reused = trainer.train_rlhf(experience)
    assert reused[0] < queued[0]
    experience["rewards"] += 2
    assert trainer.train_rlhf(experience)[0] < reused[0] - 0.3


def test_reference_gives_the_starting_logits_after_five_plain_lora_updates(loop, actor, tmp_path):
    trainer, batch = loop(actor_lora_dim=4, actor_lora_learning_rate=1e-2)
    for step in range(5):
        trainer.train_rlhf(trainer.generate_experience(*batch, step))
    engine, ids = trainer.rlhf_engine, torch.tensor(models.texts([12]))
    start = AutoModelForCausalLM.from_pretrained(actor)(ids).logits
    torch.testing.assert_close(engine.ref.module.model(ids).logits, start, atol=0, rtol=0)
    ds.save_hf_format(engine.actor, trainer.tokenizer, trainer.args, sub_folder="actor")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "actor")(ids).logits
    torch.testing.assert_close(saved, engine.actor.module.model(ids).logits, atol=1e-4, rtol=1e-4)
    assert (saved - start).abs().max() > 0.1


def test_unsupervised_text_joins_the_same_update(loop):
    trainer, batch = loop(ds.DeepSpeedPPOTrainerUnsupervised, unsupervised_dataset_name="mine")
    text, losses = {"input_ids": torch.tensor(models.texts([12, 12]))}, []
    for step in range(3):
        trainer.train_rlhf(trainer.generate_experience(*batch, step))
        assert trainer.actor_model.updates_applied == step
        losses.append(float(trainer.train_unsupervised(text, 27.8)))
    assert losses[2] < losses[0] - 0.3 and trainer.metrics["unsupervised_loss"] == pytest.approx(losses[2], abs=1e-4)


@pytest.mark.parametrize("leading", [0, 1])
def test_load_and_score_script_is_not_moved_by_padding(leading, capsys):
    folder = tiny.FIXTURES / "checkpoints/reward_opt"
    recorded = tiny.fixture_json("checkpoints/expected.json")["checkpoints"]["reward_opt"]["sequences"][:2]
    tokenizer = ds.load_hf_tokenizer(folder)
    model = ds.create_critic_model(folder, tokenizer, ds.get_eval_ds_config(False, "bf16"), leading, rlhf_training=True)
    for side in ("left", "right"):
        batch = tokenizer(
            [row["text"] for row in recorded],
            padding="max_length",
            max_length=40,
            padding_side=side,
            return_tensors="pt",
        )
        result = model.forward_value(**batch, prompt_length=2)
        assert result["chosen_end_scores"].tolist() == pytest.approx([row["score"] for row in recorded], abs=1e-4)
        assert result["values"][1][batch["attention_mask"][1].bool()].tolist() == pytest.approx(
            recorded[1]["values"], abs=1e-4
        )
    ds.print_rank_0("first", 0), ds.print_rank_0("second", 1)
    assert capsys.readouterr().out.endswith("first\n")


def test_padded_data_sets_train_a_plain_model_that_saves(tmp_path, actor, common):
    tokenizer = ds.load_hf_tokenizer(actor, add_special_tokens=[f"<{n}>" for n in range(9)])
    model = ds.create_hf_model(AutoModelForCausalLM, actor, tokenizer)
    sets = [
        ds.create_prompt_dataset(0, [common["data_path"]], "2,4,4", tmp_path, phase, 1, tokenizer, 32)[0]
        for phase in (1, 2)
    ]
    item = sets[0][0]
    real = item["input_ids"][item["attention_mask"].bool()].tolist()
    assert real[-1] == tokenizer.eos_token_id and [tensor.shape for tensor in sets[1][0]] == [(1, 32)] * 4
    loss = model(**{name: tensor[None] for name, tensor in item.items()}).loss
    torch.testing.assert_close(loss, -models.plain_logprobs(model, real).mean())
    ds.save_hf_format(model, tokenizer, Namespace(output_dir=tmp_path / "out"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == 312


@pytest.mark.parametrize("stage", [0, 3])
def test_a_scripts_reward_model_saves_what_it_trained_and_scores_as_ours(tmp_path, common, capsys, stage):
    start = tiny.language_model(tmp_path / "start", "llama", "tiny-opt")
    args = Namespace(**common, model=start, stage=stage, output_dir=tmp_path / "out")
    own_loops.own_reward(args)
    assert capsys.readouterr().out.count("main.py takes the same flags and is faster") == 1
    tokenizer = ds.load_hf_tokenizer(args.output_dir)
    model = ds.create_critic_model(args.output_dir, tokenizer, None, dropout=0.0)
    (batch,) = own_loops.batches(args, tokenizer, 2, ds.DataCollatorReward(), 1)
    pairs = [[ids[mask.bool()].tolist() for ids, mask in zip(*batch.values(), strict=True)][n::4] for n in range(4)]
    margins = []
    for chosen, rejected in pairs:
        good, bad = (model.v_head(model.rwtransformer(torch.tensor([ids]))[0])[0, :, 0] for ids in (chosen, rejected))
        places = range(oracle.first_difference(chosen, rejected), max(len(good), len(bad)))
        margins.append(torch.stack([good[min(t, len(good) - 1)] - bad[min(t, len(bad) - 1)] for t in places]))
    wanted = sum(-torch.nn.functional.logsigmoid(margin).mean().item() for margin in margins) / 4
    assert tiny.fixture_json(args.output_dir / "losses.json")[-1] == pytest.approx(wanted, abs=1e-4)

    texts = ["the cat is red", "no idea"]  # closed as rw_eval.py closes them, with a text that is not this model's EOS
    batch = tokenizer([text + "<|endoftext|>" for text in texts], padding=True, return_tensors="pt")
    result, wanted = model(**batch), tiny.scores(capsys, args.output_dir, texts)
    assert [result[f"{side}_mean_scores"].item() for side in ("chosen", "rejected")] == pytest.approx(wanted, abs=1e-4)
    assert model.forward_value(**batch)["chosen_end_scores"].tolist() == pytest.approx(wanted, abs=1e-4)


def test_lora_helpers_freeze_group_and_merge(actor):
    model, ids = ds.create_hf_model(AutoModelForCausalLM, actor, ds.load_hf_tokenizer(actor)), torch.tensor([[5, 6, 7]])
    names = list(model.state_dict())
    model = ds.convert_linear_layer_to_lora(model, "decoder.layers.", 2, lora_scaling=8)
    groups = ds.get_optimizer_grouped_parameters(model, 0.1, 0.5)
    # Both embeddings; two matrices for four linear layers in two blocks; their biases and five norms.
    assert [(len(g["params"]), g["weight_decay"], g.get("lr")) for g in groups] == [
        (2, 0.1, None), (16, 0.1, 0.5), (18, 0, None),
    ]  # fmt: skip
    before = model(ids).logits
    for parameter in groups[1]["params"]:
        torch.nn.init.normal_(parameter, std=0.1)
    adapted = model(ids).logits
    assert (adapted - before).abs().max() > 0.1 and model.model is model.base_model
    assert list(ds.convert_lora_to_linear_layer(model).state_dict()) == names
    torch.testing.assert_close(model.train()(ids).logits, adapted, atol=1e-4, rtol=1e-4)
    assert "no longer learn" in log.warnings[-1]


def test_the_engines_average_moves_once_and_another_models_moves_when_asked(loop):
    trainer, batch = loop(enable_ema=True)
    engine, start = trainer.rlhf_engine, flat(trainer.actor_model)
    ds.moving_average(engine.actor, engine.actor_ema, beta=0.75)
    trainer.train_rlhf(experience := trainer.generate_experience(*batch, 0))
    ds.moving_average(engine.actor, engine.actor_ema, beta=0.75)
    average = torch.cat([part.flatten() for part in engine.actor_ema.parts.values()])
    torch.testing.assert_close(average, 0.75 * start + 0.25 * flat(engine.actor))
    scores = engine.reward.forward_value(experience["input_ids"], experience["attention_mask"], prompt_length=16)
    torch.testing.assert_close(scores["chosen_end_scores"], experience["rewards"])
    first, second = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    first.weight.data.fill_(1), second.weight.data.fill_(5)
    ds.moving_average(first, second, beta=0.75)
    assert second.weight.item() == 4


def test_small_helpers(capsys):
    rounds, average = ds.MiniDataset(2, 2), ds.ExponentialMovingAverage()
    assert rounds.add({"a": torch.arange(3)}) is None
    assert [part["a"].tolist() for part in rounds.add({"a": torch.tensor([7])})] == [[0, 1], [2], [7]]
    assert rounds.add([[None] * 3]) is None and rounds.add([[1]]) == [[[None, None]], [[None]], [[1]]]
    assert [average.get(), average.update(10), average.update(0), average.get()] == [0, 10, 9, 9]
    ds.print_throughput(torch.nn.Linear(2000, 1000), Namespace(per_device_train_batch_size=50, max_seq_len=1000), 2)
    assert "0.002 B, Latency: 2.00s, TFLOPs: 0.30, Samples/sec: 25.00" in capsys.readouterr().out


def test_a_scripts_prompts_follow_the_format_that_was_saved_with_the_model(tmp_path, supervised):
    tiny.run("sft", **supervised, prompt_template="no {prompt} is", output_dir=tmp_path)
    tokenizer = ds.load_hf_tokenizer(tmp_path)
    data, _ = ds.create_prompt_dataset(0, [supervised["data_path"]], "0,0,1", tmp_path / "cache", 3, 1, tokenizer, 64)
    assert re.fullmatch("no .+ is", tokenizer.decode(data[0][0]))
