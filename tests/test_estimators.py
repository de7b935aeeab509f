"""What a copy of step 3 can add: rewards for single tokens, and estimators."""

import numpy as np
import pytest
import tiny
import torch

from dschat.api import Experience, Scorer, UserError
from dschat.step3_rlhf_finetuning import advantages, main, objective
from dschat.utils import log
from dschat.utils.errors import RunError


def add_scorer(monkeypatch, scorer):
    stock = main.make_scorers
    monkeypatch.setattr(main, "make_scorers", lambda *given: [*stock(*given), scorer])


@pytest.fixture
def flags(rlhf, function):
    return rlhf | {
        "critic_model_name_or_path": None,
        "reward_function": function("return [3] * len(answers)"),
        "kl_ctl": 0,
    }


def test_ppo_puts_rewards_for_single_tokens_on_those_tokens(tmp_path, flags, monkeypatch):
    add_scorer(monkeypatch, Scorer("even", -2, lambda samples: [[t % 2 == 0 for t in s.answer] for s in samples]))
    stock, batches = objective.compute_losses, []
    monkeypatch.setattr(
        objective, "compute_losses", lambda batch, config: batches.append(batch) or stock(batch, config)
    )
    tiny.run("rlhf", **flags | {"max_steps": 1}, gamma=0.5, output_dir=tmp_path)
    (batch,) = batches
    for sample, returns in zip(batch.samples, batch.returns.split(batch.lengths), strict=True):
        rewards = [-2.0 * (token % 2 == 0) for token in sample.answer]
        assert sample.score == sum(rewards) + 3
        rewards[-1] += 3
        by_hand = [sum(0.5**n * reward for n, reward in enumerate(rewards[at:])) for at in range(len(rewards))]
        torch.testing.assert_close(returns, torch.tensor(by_hand))
        resumed = Experience.from_json(sample.to_json())
        np.testing.assert_array_equal(resumed.token_rewards, sample.token_rewards)


def test_a_scorer_that_miscounts_the_tokens_is_named(flags, monkeypatch):
    add_scorer(monkeypatch, Scorer("long", 1, lambda samples: [[0] * len(sample.tokens) for sample in samples]))
    with pytest.raises(UserError, match="The scorer long gave .* one for each token of sample.answer"):
        tiny.run("rlhf", **flags)


def test_an_estimator_that_divides_by_zero_is_named(flags, monkeypatch):
    monkeypatch.setattr(advantages.GRPO, "compare", lambda _, rewards, penalties: rewards / rewards.std())
    with pytest.raises(RunError, match="All 2 updates were skipped"):
        tiny.run(
            "rlhf", **flags | {"per_device_training_batch_size": 16}, advantage_estimator="grpo", samples_per_prompt=2
        )
    assert any("GRPO.compare gives non-finite advantages" in warning for warning in log.warnings)
