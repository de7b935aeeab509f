"""Scripts of the kind that people write against DeepSpeed-Chat's names."""

from argparse import Namespace

import models
import pytest
import tiny
import torch
from release_surface import find
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

# By DeepSpeed-Chat's paths, which exist only at run time.
DeepSpeedPPOTrainer = find("dschat.rlhf.ppo_trainer", "DeepSpeedPPOTrainer")
DeepSpeedPPOTrainerUnsupervised = find("dschat.rlhf.ppo_trainer", "DeepSpeedPPOTrainerUnsupervised")
DeepSpeedRLHFEngine = find("dschat.rlhf.rlhf_engine", "DeepSpeedRLHFEngine")
DataCollatorRLHF = find("dschat.utils.data.data_utils", "DataCollatorRLHF")
create_prompt_dataset = find("dschat.utils.data.data_utils", "create_prompt_dataset")
get_eval_ds_config = find("dschat.utils.ds_utils", "get_eval_ds_config")
create_critic_model = find("dschat.utils.model.model_utils", "create_critic_model")
create_hf_model = find("dschat.utils.model.model_utils", "create_hf_model")
load_hf_tokenizer, print_rank_0, save_hf_format, to_device = (
    find("dschat.utils.utils", name) for name in ("load_hf_tokenizer", "print_rank_0", "save_hf_format", "to_device")
)


@pytest.fixture
def loop(tmp_path, actor, reward, common):
    def start(trainer_class=DeepSpeedPPOTrainer, **flags):
        args = Namespace(
            max_prompt_seq_len=16, max_answer_seq_len=8, actor_learning_rate=1e-3, num_warmup_steps=0, seed=None
        )
        vars(args).update(output_dir=str(tmp_path), dtype="fp32", **flags)
        tokenizer = load_hf_tokenizer(actor, fast_tokenizer=True)
        data, _ = create_prompt_dataset(
            -1, [common["data_path"]], "2,4,4", common["data_output_path"], 3, 1234, tokenizer, 16
        )
        batch = to_device(next(iter(DataLoader(data, batch_size=8, collate_fn=DataCollatorRLHF(16, 1)))), "cpu")
        engine = DeepSpeedRLHFEngine(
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
    save_hf_format(engine.actor, trainer.tokenizer, trainer.args, sub_folder="actor")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "actor")(ids).logits
    torch.testing.assert_close(saved, engine.actor.module.model(ids).logits, atol=1e-4, rtol=1e-4)
    assert (saved - start).abs().max() > 0.1


def test_unsupervised_text_joins_the_same_update(loop):
    trainer, batch = loop(DeepSpeedPPOTrainerUnsupervised, unsupervised_dataset_name="mine")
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
    tokenizer = load_hf_tokenizer(folder)
    model = create_critic_model(folder, tokenizer, get_eval_ds_config(False, "bf16"), leading, rlhf_training=True)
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
    print_rank_0("first", 0), print_rank_0("second", 1)
    assert capsys.readouterr().out.endswith("first\n")


def test_padded_data_sets_train_a_plain_model_that_saves(tmp_path, actor, common):
    tokenizer = load_hf_tokenizer(actor, add_special_tokens=[f"<{n}>" for n in range(9)])
    model = create_hf_model(AutoModelForCausalLM, actor, tokenizer)
    sets = [
        create_prompt_dataset(0, [common["data_path"]], "2,4,4", tmp_path, phase, 1, tokenizer, 32)[0]
        for phase in (1, 2)
    ]
    item = sets[0][0]
    real = item["input_ids"][item["attention_mask"].bool()].tolist()
    assert real[-1] == tokenizer.eos_token_id and [tensor.shape for tensor in sets[1][0]] == [(1, 32)] * 4
    loss = model(**{name: tensor[None] for name, tensor in item.items()}).loss
    torch.testing.assert_close(loss, -models.plain_logprobs(model, real).mean())
    save_hf_format(model, tokenizer, Namespace(output_dir=tmp_path / "out"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == 312
