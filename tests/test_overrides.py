"""Subclasses of DeepSpeedPPOTrainer, against the oracle with the same change."""

import re
from argparse import Namespace
from statistics import fmean
from types import SimpleNamespace

import oracle
import pytest
import tiny
import torch
from own_loops import ds
from test_oracle import DEFAULTS, assert_agree, low_words, watch_engines, world  # noqa: F401
from torch.nn.utils.rnn import pad_sequence

from dschat.utils.errors import UserError

Stock = ds.DeepSpeedPPOTrainer
METHODS = ["_generate_sequence", "compute_rewards", "get_advantages_and_returns", "actor_loss_fn", "critic_loss_fn"]
GRPO = {"advantage_estimator": "grpo", "samples_per_prompt": 2}


def through_super(*names):
    return type("Same", (Stock,), {n: lambda self, *a, n=n: getattr(Stock, n)(self, *a) for n in names})


class Unchecked(oracle.Rlhf):
    def check_draws(self, answered):
        """Some trainers change the answers."""


@pytest.fixture
def train(world, monkeypatch):  # noqa: F811
    """Two updates on the same samples, so that the clips act. Gives what the trainer did, and how to ask the oracle."""

    def run(trainer_class, before_update=lambda trainer: None, **changes):
        flags = {"actor_model_name_or_path": world.policy, "critic_model_name_or_path": world.paths["<scorer>"]}
        flags |= {"actor_learning_rate": 1e-2, "critic_learning_rate": 1e-2, "max_answer_seq_len": 6, "max_steps": 2}
        flags |= {"num_warmup_steps": 0, "max_prompt_seq_len": 4, "micro_batch_tokens": 20, "dtype": "fp32"} | changes
        watched, args, tokenizer = watch_engines(monkeypatch), Namespace(**flags), ds.load_hf_tokenizer(world.policy)
        engine = ds.DeepSpeedRLHFEngine(world.policy, world.paths["<scorer>"], tokenizer, args, 2)
        trainer, prompts = trainer_class(engine, args), [torch.tensor(prompt) for prompt, _, _ in world.rows * 2]
        prompts, parts = pad_sequence(prompts, True, padding_side="left"), changes.get("gradient_accumulation_steps", 1)
        batches = [trainer.generate_experience(part, part != 0, 0) for part in prompts.chunk(parts)]
        for batch in batches * 2:
            before_update(trainer)
            trainer.train_rlhf(batch)
        answered = [
            (ids[:4][mask[:4]].tolist(), ids[4:][mask[4:]].tolist())
            for batch in batches
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        ]
        starts, found = (dict(zip(("actor", "critic"), part, strict=False)) for part in zip(*watched, strict=True))

        def assert_like(oracle_class=oracle.Rlhf, **more):
            twin = oracle_class(SimpleNamespace(**DEFAULTS["rlhf"] | flags | more), starts, low_words)
            twin.centre = fmean(twin.by_model(*pair) for pair in answered[: len(batches[0]["input_ids"])])
            samples = twin.experience(answered)
            twin.update(samples, 1, None), twin.update(samples, 2, None)
            assert_agree(found, {role: own.history for role, own in twin.trainers.items()}, starts)

        return SimpleNamespace(trainer=trainer, answered=answered, assert_like=assert_like)

    return run


@pytest.mark.parametrize(
    ("names", "flags"),
    [([name], {}) for name in METHODS]
    + [(METHODS, {"gradient_accumulation_steps": 2, "whiten_advantages": True, "missing_eos_penalty": 1.5})]
    + [(["compute_rewards", "actor_loss_fn"], GRPO | {"missing_eos_penalty": 1.5})],
)
def test_calling_super_changes_nothing(train, names, flags):
    result = train(through_super(*names), **flags)
    assert len({len(answer) for _, answer in result.answered}) > 1
    result.assert_like()


def test_a_trainer_that_overrides_nothing_makes_no_further_pass(train, monkeypatch):
    monkeypatch.setattr("dschat.compat.ppo_trainer.EditedBatch", None)
    train(type("Logging", (Stock,), {"train_rlhf": lambda self, batch: Stock.train_rlhf(self, batch)})).assert_like()


ATTRIBUTES = {"kl_ctl": 2.0, "clip_reward_value": 0.5, "cliprange": 0.02, "cliprange_value": 5, "gamma": 0.8}
ATTRIBUTES |= {"lam": 0.5}


@pytest.mark.parametrize("how", ["on the class", "on the instance", "beside an override"])
def test_each_attribute_counts(train, tmp_path, how):
    class Drifted(through_super("actor_loss_fn") if how == "beside an override" else Stock):
        def generate_experience(self, *inputs):
            experience = super().generate_experience(*inputs)
            experience["ref_logprobs"] *= 1.2  # the first samples would have no KL
            return experience

    class Twin(oracle.Rlhf):
        def rewards(self, sample):
            return super().rewards(sample) + self.kl_ctl * 0.2 * sample.old

    if how == "on the class":
        result = train(type("Set", (Drifted,), ATTRIBUTES))
    else:
        result = train(Drifted, lambda trainer: vars(trainer).update(ATTRIBUTES))
    result.assert_like(Twin, **ATTRIBUTES)
    for name in ATTRIBUTES if how == "on the class" else ():
        with pytest.raises(AssertionError):
            result.assert_like(Twin, **ATTRIBUTES | {name: DEFAULTS["rlhf"][name]})
            pytest.fail(f"{name} makes no difference")


class TokenCost(Stock):
    def compute_rewards(self, *inputs):
        return super().compute_rewards(*inputs) - 0.3

    class Twin(oracle.Rlhf):
        def rewards(self, sample):
            return super().rewards(sample) - 0.3


class ScoreOneLate(Stock):
    """Where DeepSpeed-Chat's own method puts it."""

    def compute_rewards(self, prompts, log_probs, ref_log_probs, reward_score, action_mask):
        late = prompts.shape[1] - 1 + action_mask[:, prompts.shape[1] - 1 :].sum(1, keepdim=True)
        return torch.zeros_like(log_probs).scatter(1, late.clamp(max=log_probs.shape[1] - 1), -reward_score[:, None])

    class Twin(oracle.Rlhf):
        def rewards(self, sample):
            return -super().rewards(sample)

        def score(self, prompt, answer):
            return float(self.judge([prompt + [token for token in answer if token]])[0, -1])


class NoBaseline(Stock):
    def get_advantages_and_returns(self, values, rewards, start):
        _, returns = super().get_advantages_and_returns(values, rewards, start)
        return returns, returns / 2

    class Twin(oracle.Rlhf):
        def advantages_and_returns(self, sample):
            _, returns = super().advantages_and_returns(sample)
            return returns, returns / 2


class AcrossTheBatch(Stock):
    """Neither loss is a sum over micro-batches."""

    def actor_loss_fn(self, logprobs, old_logprobs, advantages, mask):
        return super().actor_loss_fn(logprobs, old_logprobs, advantages, mask) + logprobs[mask.bool()].std()

    def critic_loss_fn(self, values, old_values, returns, mask):
        return (values - returns)[mask.bool()].norm()

    class Twin(oracle.Rlhf):
        def actor_loss(self, new, old, advantages):
            return super().actor_loss(new, old, advantages) + new.std()

        def critic_loss(self, new, old, returns):
            return (new - returns).norm()


class FewerAndShorter(Stock):
    Twin = Unchecked

    def _generate_sequence(self, prompts, mask, step):
        rows = super()._generate_sequence(prompts, mask, step)[1:, :-2].flip(0)
        rows[0, 4:] = torch.tensor([7, 0, 9, 9])
        return rows


class OwnGenerate(Stock):
    Twin = Unchecked

    def _generate_sequence(self, prompts, mask, step):
        assert self.actor_model.module.config.model_type == self.ref_model.module.config.model_type == "llama"
        options = {"max_new_tokens": self.max_answer_seq_len, "pad_token_id": 0, "synced_gpus": self.z3_enabled}
        return self.actor_model.module.generate(prompts, attention_mask=mask, do_sample=False, **options)


@pytest.mark.parametrize("edited", [TokenCost, ScoreOneLate, NoBaseline, AcrossTheBatch, FewerAndShorter, OwnGenerate])
def test_a_changed_method_gives_the_oracles_update_for_that_change(train, world, edited):  # noqa: F811
    result = train(edited)
    result.assert_like(edited.Twin)
    with pytest.raises(AssertionError):
        result.assert_like()
    if edited is FewerAndShorter:
        assert len(result.answered) == 11 and result.answered[0] == (world.rows[-1][0], [7, 0])


def test_a_changed_reward_counts_under_grpo(train):
    class Twin(oracle.Rlhf):
        def score(self, prompt, answer):
            return super().score(prompt, answer) - 0.3 * len(answer)

    train(TokenCost, **GRPO | {"samples_per_prompt": 3}).assert_like(Twin)


def weight_norm(self, logprobs, *_):
    return logprobs.sum() + next(self.actor_model.module.parameters()).norm()


@pytest.mark.parametrize(
    ("members", "flags", "message"),
    [
        ({"actor_loss_fn": weight_norm}, {}, "actor_loss_fn must reach the model through its first argument"),
        ({"critic_loss_fn": lambda self, values, *_: values}, {}, r"critic_loss_fn must give a tensor of shape \[\]"),
        ({"critic_loss_fn": lambda *_: 0}, GRPO, "critic_loss_fn is overridden, but would never be called"),
        ({"kl_ctl": 0.1}, {"kl_ctl": 0}, "needs a reference model"),
        ({"_generate_sequence": lambda *_: None}, {}, r"left the ranks \[0\] answers"),
    ],
)
def test_an_override_that_cannot_take_effect_is_refused(train, members, flags, message):
    with pytest.raises(UserError, match=message):
        train(type("Odd", (Stock,), members), **flags)


def test_the_manuals_subclass_takes_effect(train):
    class Twin(oracle.Rlhf):
        def score(self, prompt, answer):
            score = float(self.judge([prompt + [token for token in answer if token]])[0, -1])
            return max(self.centre - 5, min(self.centre + 5, score - 0.01 * len(answer)))

    exec(re.search(r"(?s)```python\n(.*?)```", (tiny.ROOT / "docs/migration.md").read_text())[1], names := {})
    result = train(names["BriefTrainer"])
    result.assert_like(Twin, kl_ctl=0.05)
    assert result.trainer.metrics["kl_ctl"] == 0.05
