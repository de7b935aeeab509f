"""The drafter alone, the choice of a step's width, and whole rollouts with drafts against those without."""

import random
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import models
import numpy as np
import pytest
import tiny
import torch

from dschat.utils import log
from dschat.utils.model.cost import ModelCost
from dschat.utils.model.files.tokenizer import decode_answer
from dschat.utils.model.rates import CARDS, CPU
from dschat.utils.rollout import decode_loop, sampling, scheduler
from dschat.utils.rollout.draft_policy import DraftPolicy
from dschat.utils.rollout.drafter import Drafter, history_of
from dschat.utils.rollout.sampling import Request, Sampling, tokens_through_stop
from dschat.utils.rollout.slots import Slots

QWEN3_8B = ModelCost(dense=6_946_000_000, head=622_000_000, cache_bytes={0: 147_456}, vocabulary=151_936)
H100 = CARDS["H100"]


def guessed(drafter, group, text, count):
    return drafter.guess(torch.tensor([group]), torch.tensor([history_of(text)]), count)[0].tolist()


def test_a_guess_follows_the_longest_match_and_a_groups_own_text_before_anothers():
    drafter = Drafter(1000, tiny.CPU)
    drafter.learn_text(0, [11, 12, 13, 14, 15, 16, 17])
    drafter.learn_text(0, [21, 22, 13, 24, 25])
    drafter.learn_text(1, [11, 12, 13, 34, 35, 36])
    assert guessed(drafter, 0, [5, 11, 12, 13], 3) == [14, 15, 16]
    assert guessed(drafter, 0, [5, 13], 2) == [24, 25]  # of equally long matches, the latest
    assert guessed(drafter, 1, [11, 12, 13], 2) == [34, 35]
    assert guessed(drafter, 2, [14, 15], 2) == [16, 17]


def test_only_the_tokens_that_a_step_has_kept_are_learned():
    drafter = Drafter(1000, tiny.CPU)
    drafter.learn_text(0, [8, 50])
    texts = torch.tensor([[*history_of([6]), 7, 8, 9], [*history_of([8]), 60, 61, 62]])
    drafter.learn(torch.tensor([0, 0]), texts, counts=torch.tensor([2, 0]))
    assert guessed(drafter, 0, [6], 3) == [7, 8, 50]


def width_at(hit_rate, rows, length, cost=QWEN3_8B, rates=H100):
    policy = DraftPolicy(cost, rates)
    policy.count(10_000, round(10_000 * hit_rate))
    return policy.width(rows, length)


def test_drafts_are_on_only_where_steps_are_bound_by_bytes_and_guesses_come_true():
    assert width_at(0.4, rows=16, length=4000) == width_at(0.6, rows=64, length=4000) == 4
    assert width_at(0.0, rows=16, length=4000) == width_at(0.02, rows=16, length=4000) == 1
    assert width_at(0.4, rows=512, length=300) == width_at(0.2, rows=200, length=100) == 1
    assert width_at(0.4, 32, 300, rates=CPU) == 1 < width_at(0.4, 1, 300, rates=CPU)
    experts = replace(QWEN3_8B, dense=0.9e9, experts=29e9, routed_share=8 / 128, cache_bytes={0: 98_304})
    assert width_at(0.3, 2, 500, experts) == 1 < width_at(0.3, 64, 500, experts)  # more tokens read more experts


def test_drafts_switch_off_again_when_guesses_stop_coming_true():
    policy = DraftPolicy(QWEN3_8B, H100)
    policy.count(5000, 2500)
    assert policy.width(32, 2000) == 4
    for _ in range(30):
        policy.count(500, 0)
    assert policy.width(32, 2000) == 1


def widths_of(monkeypatch):
    step, widths = Slots.step, []
    monkeypatch.setattr(Slots, "step", lambda slots, count, width: widths.append(width) or step(slots, count, width))
    return widths


def test_by_default_random_text_gets_no_drafts_and_text_that_repeats_does(actor, monkeypatch):
    model, widths = models.load(actor), widths_of(monkeypatch)
    models.answer(model, [[5]], Sampling(60, (), temperature=50.0))
    assert set(widths) == {1} and len(widths) == 60
    widths.clear()
    monkeypatch.setattr(Sampling, "draw", lambda _, logits, *__: (torch.full((len(logits), 1), 7), logits[:, :1]))
    assert models.answer(model, [[5]], Sampling(60, ()))[0].tokens == [7] * 60
    assert widths[0] == 1 and widths[-1] > 1 and len(widths) < 45


@pytest.mark.parametrize("family", ["gpt2", "starcoder2", "gpt_oss", "gemma4_text+shared_kv", "phi3+longrope", "llama"])
@pytest.mark.parametrize("seed", range(2))
def test_drafts_change_no_token_of_any_episode(tmp_path, monkeypatch, family, seed):
    """With sliding windows, sinks, stop strings, tools, evictions and fused adapters. With few tokens, drafts hit."""
    draw = random.Random(f"{family}{seed}")
    monkeypatch.setattr(scheduler, "PAGE_TOKENS", 4)
    monkeypatch.setattr(decode_loop, "DEVICES_WITH_FREE_SYNCS", ("cpu",) * seed)
    save = tiny.shaped_model if family in tiny.SHAPES else tiny.language_model
    model = models.load(save(tmp_path, family), lora_dim=2 * (family == "llama"))
    models.move_adapters(model)
    model.vocabulary = 6

    def find_stop(_, answer, searched):
        return next((end for end in range(searched + 1, len(answer) + 1) if answer[end - 2 : end] == [5, 3]), None)

    def reply(number, _):
        (future := Future()).set_result([1 + number % 4] * (number % 5))
        return future

    settings = Sampling(40, (0,), seed=seed, top_k=3, find_stop=find_stop)
    prompts = [draw.choices(range(1, 6), k=length) for length in (1, 7, 14)]
    requests = [Request(prompt, settings, index, n) for index, prompt in enumerate(prompts) for n in range(3)]
    wanted = models.played(models.sampler(model, draft_tokens=0), requests, reply)
    chunks = {"rollout_rows": draw.randint(2, 9), "cache_tokens": draw.choice([0, 90])}
    sampler = models.sampler(model, draft_tokens=draw.randint(1, 7), **chunks)
    for turns, plain_turns in zip(models.played(sampler, requests, reply), wanted, strict=True):
        assert [(t.tokens, t.finish_reason) for t in turns] == [(t.tokens, t.finish_reason) for t in plain_turns]
        for turn, plain_turn in zip(turns, plain_turns, strict=True):
            np.testing.assert_allclose(turn.logprobs, plain_turn.logprobs, atol=1e-4)
    assert sampler.counts.tokens > 1.1 * sampler.counts.row_steps


def test_a_model_with_recurrent_layers_never_drafts_and_says_so(tmp_path, monkeypatch):
    model, widths = models.load(tiny.shaped_model(tmp_path, "qwen3_5_text")), widths_of(monkeypatch)
    models.answer(model, [[5]], Sampling(5, ()), draft_tokens=3)
    assert widths == [1] * 5 and "--draft_tokens has no effect" in log.warnings[-1]


def test_a_run_reports_its_tokens_per_step_and_learns_the_same(tmp_path, steady_rlhf):
    flags = steady_rlhf | {"temperature": 0.05, "max_answer_seq_len": 30, "eos_token": "~", "dtype": "fp32"}
    for drafts in (0, 3):
        tiny.run("rlhf", **flags, draft_tokens=drafts, output_dir=tmp_path / str(drafts))
    assert tiny.metrics(tmp_path / "0", "tokens_per_step") == [1, 1]
    assert min(tiny.metrics(tmp_path / "3", "tokens_per_step")) > 1.5
    assert tiny.metrics(tmp_path / "3", "reward") == pytest.approx(tiny.metrics(tmp_path / "0", "reward"), abs=1e-5)


def test_a_search_for_stop_strings_decodes_only_new_text_and_finds_what_a_whole_search_does(actor, monkeypatch):
    tokenizer, draw, decoded = tiny.AutoTokenizer.from_pretrained(actor), random.Random(0), []
    monkeypatch.setattr(
        sampling, "decode_answer", lambda *given, **k: decoded.append(len(given[2])) or decode_answer(*given, **k)
    )
    find = partial(tokens_through_stop, tokenizer, ["aé€", "\n\nb a"], [5])
    found = set()
    for _ in range(60):
        answer = tokenizer.encode("".join(draw.choices("aé€\nb ", k=300)), add_special_tokens=False)
        wanted = find(answer)
        decoded.clear()
        searches = (find(answer[: searched + 7], searched) for searched in range(0, len(answer), 7))
        assert next(filter(None, searches), None) == wanted and max(decoded) <= 7 + 6
        found.add(wanted is None)
    assert found == {True, False}
