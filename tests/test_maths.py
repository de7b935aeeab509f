import pytest
import tiny
import torch

from dschat.step2_dpo_finetuning.losses import dpo_loss
from dschat.step2_reward_model.main import compared_positions, pair_loss
from dschat.step3_rlhf_finetuning import ppo_math
from dschat.utils.data.tokenizing import common_prefix

RECORDED = tiny.fixture_json("ppo_math.json")


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def by_name(case):
    return case["name"]


@pytest.mark.parametrize("case", RECORDED["ppo"], ids=by_name)
def test_ppo_gives_the_recorded_values(case):
    sequences, wanted = case["sequences"], case["score_on_last_token"]
    flat = {
        key: tensor(sum((s[key] for s in sequences), [])) for key in sequences[0] if key not in ("score", "after_end")
    }
    lengths, scores = [len(s["logprobs"]) for s in sequences], tensor([s["score"] for s in sequences]).clamp(-5, 5)
    rewards = ppo_math.token_rewards(flat["logprobs"], flat["ref_logprobs"], scores, lengths, 0.1)
    advantages, returns = ppo_math.gae(rewards, flat["values"], lengths, 1.0, 0.95)
    for name, found in (("rewards", rewards), ("advantages", advantages), ("returns", returns)):
        assert found.tolist() == pytest.approx(sum(wanted[name], []), abs=1e-9)
    actor = ppo_math.policy_loss(flat["new_logprobs"], flat["logprobs"], advantages, 0.2).mean()
    critic = ppo_math.value_loss(flat["new_values"], flat["values"], returns, 0.2).mean()
    assert [actor, critic] == pytest.approx([wanted["actor_loss"], wanted["critic_loss"]], abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_gae_equals_the_backward_recursion(seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 70, (6,)).tolist()
    rewards, values = torch.randn(2, sum(lengths), dtype=torch.float64)
    wanted = []
    for own_rewards, own_values in zip(rewards.split(lengths), values.split(lengths), strict=True):
        running, following, answer = 0, 0, []
        for reward, value in zip(own_rewards.flip(0), own_values.flip(0), strict=True):
            running, following = reward + 0.9 * following - value + 0.9 * 0.8 * running, value
            answer.insert(0, running)
        wanted += answer
    torch.testing.assert_close(ppo_math.gae(rewards, values, lengths, 0.9, 0.8)[0], tensor(wanted))


def test_rloo_and_grpo_give_values_worked_by_hand():
    returns = tensor([[1, 2, 6], [-30, -30, -30]])
    assert ppo_math.rloo_advantages(returns).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    wanted = [-2 / 7**0.5, -1 / 7**0.5, 3 / 7**0.5, 0, 0, 0]
    assert ppo_math.grpo_advantages(returns).flatten().tolist() == pytest.approx(wanted, abs=1e-5)
    penalised = ppo_math.grpo_advantages(returns, tensor([[0, 0, 0], [0.01, 0.02, 0.06]]))
    assert penalised.flatten().tolist() == pytest.approx([*wanted[:3], 0.02, 0.01, -0.03], abs=1e-5)


def test_kl_coefficient_moves_towards_the_target_by_at_most_a_tenth():
    assert [ppo_math.adapted_kl_ctl(1.0, kl, 10) for kl in (0, 10, 11, 99)] == pytest.approx([0.9, 1, 1.05, 1.1])


def loss_of(pair):
    start = common_prefix(pair["chosen_ids"], pair["rejected_ids"])
    sides = ("chosen", "rejected")
    return pair_loss(
        *(tensor(pair[f"{side}_values"])[list(compared_positions(pair[f"{side}_ids"], start))] for side in sides)
    )


def test_reward_loss_gives_the_recorded_values_where_those_read_no_padding():
    compared = 0
    for case in RECORDED["reward_model"]:
        for pair, wanted in zip(case["pairs"], case["original"]["pair_losses"], strict=True):
            is_ragged = len(pair["chosen_ids"]) != len(pair["rejected_ids"])
            if not is_ragged and case["name"] != "flag_is_1_but_no_leading_pad_id":
                assert loss_of(pair) == pytest.approx(wanted, abs=1e-9)
                compared += 1
    assert compared >= 3


def test_shorter_answer_keeps_its_last_score():
    pair = {
        "chosen_ids": [1, 2],
        "chosen_values": [9, 1],
        "rejected_ids": [1, 3, 4, 5],
        "rejected_values": [9, 0, 2, 4],
    }
    assert loss_of(pair) == pytest.approx(-torch.nn.functional.logsigmoid(tensor([1, -1, -3])).mean())


@pytest.mark.parametrize("case", RECORDED["dpo"], ids=by_name)
def test_dpo_gives_the_recorded_loss(case):
    def reward(pair, side):
        ratios = tensor(pair[f"{side}_logprobs"]) - tensor(pair[f"{side}_ref_logprobs"])
        return case["beta"] * ratios[common_prefix(pair["chosen_ids"], pair["rejected_ids"]) - 1 :].sum()

    chosen, rejected = (tensor([reward(pair, side) for pair in case["pairs"]]) for side in ("chosen", "rejected"))
    assert dpo_loss(chosen, rejected, case["label_smoothing"]).mean() == pytest.approx(
        case["original"]["loss"], abs=1e-9
    )


def slopes_of(loss, ratios, advantages, *settings):
    logprobs = tensor(ratios).log().requires_grad_()
    loss(logprobs, torch.zeros_like(logprobs), tensor(advantages), *settings).sum().backward()
    return logprobs.grad.tolist()


def test_todays_losses_give_slopes_worked_by_hand():
    ratios, advantages = [1.25, 1.3, 0.75, 0.75, 9], [1, 1, 1, -1, -1]
    assert slopes_of(ppo_math.policy_loss, ratios, advantages, 0.2, 0.28) == pytest.approx([-1.25, 0, -0.75, 0, 9])
    clipped = ppo_math.is_clipped(tensor(ratios).log(), tensor(advantages), 0.2, 0.28)
    assert clipped.tolist() == [False, True, False, True, False]
    assert slopes_of(ppo_math.cispo_loss, ratios, advantages, 5) == pytest.approx([-1.25, -1.3, -0.75, 0.75, 5])
    # The first answer's ratio is 1.1, though both its tokens are far out; the second's is 2.
    found = slopes_of(ppo_math.gspo_loss, [4 * 1.21, 1 / 4, 4, 1], [1, 3, 1, 1], [2, 2], 0.2, 0.2)
    assert found == pytest.approx([-0.55, -1.65, 0, 0])
    assert ppo_math.sampler_weights(tensor([0.1, 0.9]).log(), tensor([0.2, 0.1]).log(), 2).tolist() == pytest.approx(
        [0.5, 2]
    )
    assert [ppo_math.overlong_penalty(length, 10, 4) for length in (5, 6, 7, 10)] == [0, 0, 0.25, 1]
