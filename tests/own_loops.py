"""Short scripts of our own, written as people write theirs: on DeepSpeed-Chat's names, with DeepSpeed's engine."""

import importlib
import json
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM

from dschat.utils.engine import zero
from dschat.utils.job import ranks

MODULES = ["utils.utils", "utils.ds_utils", "utils.perf", "utils.module.lora", "utils.model.model_utils"]
MODULES += ["utils.data.data_utils", "rlhf.ppo_trainer", "rlhf.rlhf_engine"]
ds = SimpleNamespace(**{k: v for name in MODULES for k, v in vars(importlib.import_module(f"dschat.{name}")).items()})
ROWS = 4  # in a batch, over all ranks


def parse(argv):
    """Each flag has one value."""
    values = {name[2:]: value for name, value in zip(argv[::2], argv[1::2], strict=True)}
    return Namespace(**{name: int(value) if value.isdigit() else value for name, value in values.items()})


def batches(args, tokenizer, phase, collate, count):
    split = ",".join(str(int(phase == number)) for number in (1, 2, 3))
    data, _ = ds.create_prompt_dataset(0, [args.data_path], split, args.data_output_path, phase, 1, tokenizer, 32)
    return [collate([data[row] for row in ranks.share_of(range(n * ROWS, (n + 1) * ROWS))]) for n in range(count)]


def configured(config):
    """Two batches to an update."""
    return config | {"train_micro_batch_size_per_gpu": ROWS // ranks.count(), "train_batch_size": 2 * ROWS}


def save(model, tokenizer, args, below=""):
    model = ds.convert_lora_to_linear_layer(model)
    if ds.is_rank_0():
        ds.save_hf_format(model, tokenizer, args, below)
    if args.stage == 3:
        ds.save_zero_three_model(model, ranks.rank(), Path(args.output_dir, below), zero_stage=3)


def fit(args, create, phase, collate, loss_of, forced=()):
    zero.join_job(600)
    ds.set_random_seed(1)
    config, tokenizer = configured(ds.get_train_ds_config(False, "fp32", args.stage)), ds.load_hf_tokenizer(args.model)
    model = ds.convert_linear_layer_to_lora(create(tokenizer, config), "attn", 4)
    model = ds.only_optimize_lora_parameters(ds.convert_linear_layer_to_lora(model, "mlp", 2), forced)
    model = ds.make_model_gradient_checkpointing_compatible(model)
    optimizer = torch.optim.AdamW(ds.get_optimizer_grouped_parameters(model, 0.1, 3e-2), 1e-2)
    engine = zero.library().initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.gradient_checkpointing_enable()
    engine.train()
    losses, data = [], batches(args, tokenizer, phase, collate, 1)
    for batch in data * 6:
        engine.backward(loss := loss_of(engine, batch))
        engine.step()
        losses.append(ds.get_all_reduce_mean(loss).item())
    with torch.no_grad():
        losses.append(ds.get_all_reduce_mean(loss_of(engine, data[0])).item())
    save(engine, tokenizer, args)
    if ds.is_rank_0():
        Path(args.output_dir, "losses.json").write_text(json.dumps(losses))


def language_model(args):
    return lambda tokenizer, config: ds.create_hf_model(AutoModelForCausalLM, args.model, tokenizer, config, dropout=0)


def summed_logprobs(model, batch):
    logprobs = model(input_ids=batch["input_ids"], use_cache=False).logits[:, :-1].log_softmax(2)
    return (logprobs.gather(2, batch["input_ids"][:, 1:, None])[..., 0] * batch["attention_mask"][:, 1:]).sum(1)


def own_sft(args):
    fit(args, language_model(args), 1, default_collate, lambda model, batch: -summed_logprobs(model, batch).mean())


def own_reward(args):
    def create(tokenizer, config):
        return ds.create_critic_model(args.model, tokenizer, config, 1, dropout=0, zero_stage=args.stage)

    fit(args, create, 2, ds.DataCollatorReward(), lambda model, batch: model(**batch)["loss"], ["v_head.weight"])


def own_dpo(args):
    zero.join_job(600)
    config = configured(ds.get_eval_ds_config(False, "fp32", args.stage))
    reference = language_model(args)(ds.load_hf_tokenizer(args.model), config)
    reference = zero.library().initialize(model=reference, config=config)[0]

    def loss_of(model, batch):
        with torch.no_grad():
            start = summed_logprobs(reference, batch)
        chosen, rejected = (summed_logprobs(model, batch) - start).chunk(2)
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    fit(args, language_model(args), 2, ds.DataCollatorReward(), loss_of)


class Edited(ds.DeepSpeedPPOTrainerUnsupervised):
    def compute_rewards(self, *inputs):
        return 2 * super().compute_rewards(*inputs)

    def actor_loss_fn(self, logprobs, old_logprobs, advantages, mask):
        return super().actor_loss_fn(logprobs, old_logprobs, advantages, mask) - (logprobs * mask).sum() / mask.sum()


def own_rlhf(args):
    vars(args).update(max_prompt_seq_len=32, max_answer_seq_len=8, num_warmup_steps=0, enable_ema=True, dtype="fp32")
    vars(args).update(actor_zero_stage=args.stage, critic_zero_stage=args.stage, actor_lora_dim=4, ppo_epochs=1)
    vars(args).update(actor_learning_rate=1e-2, critic_learning_rate=1e-2, generation_batches=2, whiten_advantages=True)
    vars(args).update(per_device_generation_batch_size=ROWS // ranks.count(), gradient_accumulation_steps=2)
    args.unsupervised_dataset_name, tokenizer = args.data_path, ds.load_hf_tokenizer(args.model)
    engine = ds.DeepSpeedRLHFEngine(args.model, args.reward, tokenizer, args, 2)
    text = ds.get_unsupervised_data(args, tokenizer)
    trainer, rounds = Edited(engine, args), ds.MiniDataset(2, ROWS)
    for step, batch in enumerate(batches(args, tokenizer, 3, ds.DataCollatorRLHF(32, 1), 4)):
        engine.actor.gradient_checkpointing_enable()
        fresh = trainer.generate_experience(batch["prompt"], batch["prompt_att_mask"], step)
        for experience in rounds.add(fresh) or ():
            trainer.train_rlhf(experience)
            trainer.train_unsupervised(default_collate([text[row] for row in ranks.share_of(range(ROWS))]), 0.1)
            ds.moving_average(engine.actor, engine.actor_ema, zero_stage=args.stage)
        engine.actor.gradient_checkpointing_disable()
    ds.print_throughput_step3(engine.actor.module, engine.critic, args, 2, trainer.generate_time, 1, ranks.rank())
    save(engine.actor, tokenizer, args, "actor")
    save(engine.actor_ema, tokenizer, args, "actor_ema")
    ds.save_hf_format(engine.critic, tokenizer, args, "critic")  # from every rank, as release 0.1 had it
