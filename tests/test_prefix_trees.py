"""Shared tokens are computed once: the trees themselves, how they are dealt, and the passes that a run saves."""

import random
from collections import Counter
from dataclasses import replace

import models
import pytest
import tiny
import torch

from dschat.step3_rlhf_finetuning import objective as step3
from dschat.step3_rlhf_finetuning.losses import Loss
from dschat.utils import log
from dschat.utils.model import packed
from dschat.utils.model.checks.training import check_training_paths
from dschat.utils.packing import Pack
from dschat.utils.partitioning import partition, partition_trees


def random_tree(draw, count):
    """Sequences that branch anywhere off earlier ones, end within them, repeat them, or share nothing."""
    texts = []
    for _ in range(count):
        stem = draw.choice(texts) if texts and draw.random() < 0.85 else []
        kept = draw.choice([len(stem), draw.randint(min(2, len(stem)), len(stem))])
        own = draw.choice([0, draw.randint(1, 12)]) if stem else draw.randint(2, 20)
        texts.append(stem[:kept] + draw.choices(range(3, 300), k=own))
    return texts


def prefixes(texts):
    """Counted the slow way. A repeated text computes its last token again."""
    distinct = {tuple(text[:end]) for text in texts for end in range(1, len(text) + 1)}
    return len(distinct) + len(texts) - len(set(map(tuple, texts)))


def computed(texts):
    flat = sum(map(len, texts))
    return prefixes(texts) if prefixes(texts) < flat * 15 / 16 else flat


@pytest.fixture(scope="module")
def windowed(store):
    model = models.load(tiny.language_model(store / "windowed", "starcoder2"), lora_dim=4)
    models.move_adapters(model)
    model.recompute(1)
    return model


def assert_like_plain_transformers(model, texts, starts):
    wanted = torch.cat([models.plain_logprobs(model.model, *pair) for pair in zip(texts, starts, strict=True)])
    weights, seen = torch.randn(len(wanted)), []
    wanted_gradients = models.gradients(model, wanted @ weights)
    with model.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel())):
        found = model(Pack.predicting(texts, starts, tiny.CPU)).logprobs
    assert seen == [computed(texts)]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(models.gradients(model, found @ weights), wanted_gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_tree_computes_each_prefix_once_and_gives_the_plain_gradients(windowed, seed):
    draw = random.Random(seed)
    texts = random_tree(draw, draw.randint(1, 9))
    assert_like_plain_transformers(windowed, texts, [draw.randint(1, len(text) - 1) for text in texts])


def test_an_unregistered_family_takes_trees_too(tmp_path):
    texts = random_tree(random.Random(0), 8)
    assert_like_plain_transformers(models.load(tiny.language_model(tmp_path, "olmo2")), texts, [1] * 8)


def test_the_head_predicts_a_shared_token_once_and_a_changed_pack_forgets_its_tree():
    pack = Pack.predicting([[5, 6, 7, 8], [5, 6, 7, 9]], [1, 1], tiny.CPU)
    assert pack.tree.ids.tolist() == [5, 6, 7, 8, 9] and pack.tree.positions.tolist() == [0, 1, 2, 3, 3]
    assert pack.targets[pack.tree.distinct_outputs].tolist() == [6, 7, 8, 9]
    assert replace(pack, ids=pack.ids + 1).tree is None
    assert Pack.ending([[1, *text] for text in models.texts((30, 30))], tiny.CPU).tree is None  # a BOS is too little


def test_with_dropout_each_copy_has_its_own_mask(tmp_path):
    model = models.load(tiny.language_model(tmp_path, "gpt2"))
    pack = Pack.predicting(models.texts([12]) * 2, [1, 1], tiny.CPU)
    assert (torch.sub(*model.train()(pack).logprobs.view(2, -1)) != 0).all()
    assert model.eval().tree_of(pack) is not None


def test_a_wrong_tree_fails_its_check_and_the_model_runs_flat(actor, monkeypatch):
    model, right = models.load(actor), packed.attend_tree_each
    monkeypatch.setattr(packed, "attend_tree_each", lambda pack, tree, h: right(pack, tree, replace(h, window=4)))
    model.paths = check_training_paths(model, "actor")
    assert (model.paths.packing, model.paths.prefix_trees) == ("each", False) and "Prefix trees" in log.warnings[0]
    texts = models.texts([12]) * 2
    found = model(Pack.predicting(texts, [1, 1], tiny.CPU)).logprobs
    torch.testing.assert_close(found, models.plain_logprobs(model.model, texts[0]).repeat(2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_dealing_trees_loses_nothing_and_keeps_the_budget(seed):
    draw = random.Random(seed)
    size, system = draw.choice([1, 1, 2, 3]), [7] * draw.choice([0, 1, 30])
    texts = [system + text for text in random_tree(draw, size * draw.randint(1, 30))]
    items = [texts[at : at + size] for at in range(0, len(texts), size)]
    budget, ranks, keys = draw.randint(1, 300), draw.randint(1, 4), draw.randint(2, 8)
    dealt = partition_trees(items, budget, ranks, keys)
    assert sorted(index for own in dealt for batch in own for index in batch) == list(range(len(items)))
    assert len(dealt) == ranks and len({len(own) for own in dealt}) == 1
    for batch in (batch for own in dealt for batch in own if len(batch) > 1):
        own = [text for index in batch for text in items[index]]
        assert computed(own) <= budget and sum(map(len, own)) <= keys * budget


def groups(count, size, prompt, answer, system=0):
    prompts = [[7] * system + text for text in models.texts([prompt] * count)]
    return [[prompts[n % count] + text] for n, text in enumerate(models.texts([answer] * count * size, seed=1))]


@pytest.mark.parametrize(
    ("items", "budget", "ranks", "tokens"),
    [
        (groups(4, 8, 100, 10), 200, 2, [[180, 180]] * 2),  # whole, though they do not come in order
        (groups(4, 8, 100, 10, system=50), 420, 1, [[410, 410]]),  # the system prompt once in each
        (groups(1, 8, 100, 10), 150, 1, [[140, 140]]),  # larger than the budget
        (groups(2, 8, 20, 100), 9999, 4, [[420]] * 4),  # or two ranks would have nothing to do
    ],
)
def test_groups_are_split_only_for_the_budget_or_an_idle_rank(items, budget, ranks, tokens):
    dealt = partition_trees(items, budget, ranks, 8)
    for own, wanted in zip(dealt, tokens, strict=True):
        assert [computed([items[at][0] for at in batch]) for batch in own] == pytest.approx(wanted, rel=0.05)


def test_where_nothing_is_shared_dealing_is_as_it_was():
    lengths = random.Random(0).choices(range(20, 90), k=40)
    assert partition_trees([[text] for text in models.texts(lengths)], 200, 3, 3) == partition(lengths, 200, 3)


@pytest.fixture
def passes(monkeypatch):
    """The tokens that go through each model's layers in a pack, by its role and whether there are gradients."""
    seen, layout = Counter(), packed.PackedModel.layout

    def counted(model, pack):
        ids, *rest = layout(model, pack)
        if not model.is_decoding and model.paths.prefix_trees and len(model.model.base_model.layers) == 3:
            is_trained = any(parameter.requires_grad for parameter in model.parameters())
            seen["training" if torch.is_grad_enabled() else "old" if is_trained else "frozen"] += len(ids)
        return ids, *rest

    monkeypatch.setattr(packed.PackedModel, "layout", counted)
    return seen


@pytest.fixture(scope="module")
def grouped(store, rlhf):
    """4 prompts of 12 tokens, each with 4 answers of 6. The start-up checks run on fewer layers than these 3."""
    rows = [{"prompt": f"{word} " + "the cat is red and small " * 3 + word, "n": n} for n, word in enumerate("abcd")]
    return rlhf | {
        "actor_model_name_or_path": tiny.language_model(store / "three layers", num_hidden_layers=3),
        "data_path": tiny.write_jsonl(store / "four.jsonl", rows), "eval_data_path": None,
        "critic_model_name_or_path": None, "advantage_estimator": "grpo", "samples_per_prompt": 4, "max_steps": 1,
        "per_device_generation_batch_size": 4, "per_device_training_batch_size": 16, "max_prompt_seq_len": 12,
        "max_answer_seq_len": 6, "eos_token": "~",
    }  # fmt: skip


@pytest.mark.parametrize(("budget", "has_old_pass"), [(80, False), (30, True)])
def test_the_kl_comes_from_the_training_pass_where_a_group_fits(
    tmp_path, grouped, function, passes, budget, has_old_pass
):
    reward = function("return [len(answer) for answer in answers]")
    tiny.run("rlhf", **grouped, reward_function=reward, micro_batch_tokens=budget, output_dir=tmp_path)
    (metrics,) = tiny.metrics(tmp_path)
    assert metrics["tokens"] == pytest.approx(16 * 18, abs=6) and metrics["tokens_computed"] == passes["training"]
    assert bool(passes["old"]) == has_old_pass and passes["frozen"] < 0.7 * metrics["tokens"]
    assert has_old_pass or passes["training"] <= 4 * (12 + 4 * 6)


ONE_IN_FOUR = "return [0.1 + (own == 0) * at for at, own in enumerate(columns['n'])]"


@pytest.mark.parametrize("estimator", ["rloo", "grpo"])
def test_flat_groups_get_no_pass_and_that_changes_nothing(tmp_path, grouped, function, passes, monkeypatch, estimator):
    flags = grouped | {"reward_function": function(ONE_IN_FOUR), "kl_ctl": 0, "advantage_estimator": estimator}
    flags |= {"ppo_epochs": 2, "max_steps": 2}
    tiny.run("rlhf", **flags, output_dir=tmp_path / "skipped")
    assert 0 < passes["old"] <= 12 + 4 * 6 and passes["training"] == 2 * passes["old"]
    monkeypatch.setattr(step3.Objective, "split_off_idle", lambda _, samples: (samples, []))
    tiny.run("rlhf", **flags, output_dir=tmp_path / "kept")
    for skipped, kept in zip(*(tiny.metrics(tmp_path / name) for name in ("skipped", "kept")), strict=True):
        assert skipped["flat_groups"] == 0.75 and skipped["tokens_computed"] < kept["tokens_computed"] / 3
        for name in ("grad_norm", "actor_loss", "tokens"):
            assert skipped[name] == pytest.approx(kept[name], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    "term",
    [lambda batch: -0.1 * batch.entropy, lambda batch: (0.01 - batch.entropy).relu(), lambda batch: batch.logprobs],
    ids=["entropy bonus", "a floor that is seldom reached", "likelihood"],
)
def test_a_loss_that_learns_from_flat_groups_keeps_their_pass(tmp_path, grouped, function, monkeypatch, term):
    stock = step3.compute_losses
    monkeypatch.setattr(step3, "compute_losses", lambda batch, c: stock(batch, c) | {"own": Loss(term(batch))})
    tiny.run("rlhf", **grouped, reward_function=function(ONE_IN_FOUR), kl_ctl=0, output_dir=tmp_path)
    assert tiny.metrics(tmp_path, "tokens_computed")[0] > 3 * (12 + 4 * 6)


def test_an_update_of_flat_groups_still_steps_and_warns(tmp_path, grouped, function):
    flags = {"reward_function": function("return columns['n']"), "kl_ctl": 0, "actor_weight_decay": 100}
    tiny.run("rlhf", **grouped | flags, output_dir=tmp_path)
    (metrics,) = tiny.metrics(tmp_path)
    assert (metrics["flat_groups"], metrics["grad_norm"]) == (1, 0) and metrics["tokens_computed"] <= 18
    before, after = tiny.weights(grouped["actor_model_name_or_path"]), tiny.weights(tmp_path / "actor")
    torch.testing.assert_close(after, {name: w * (0.9 if w.ndim == 2 else 1) for name, w in before.items()})
    assert any("groups are flat" in warning for warning in log.warnings)
