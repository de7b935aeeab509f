"""Rollouts on the paged cache, against recorded answers and against sampling written out in plain torch."""

import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import models
import numpy as np
import pytest
import recorded_answers
import tiny
import torch

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.job.background import in_background
from dschat.utils.rollout import decode_loop, scheduler
from dschat.utils.rollout.paged_cache import PagedCache
from dschat.utils.rollout.sampler import Sampler
from dschat.utils.rollout.sampling import Request, Sampling
from dschat.utils.rollout.slots import Slots

RECORDED = tiny.fixture_json("recorded-answers.json")
FAMILIES = ["gpt2", "starcoder2", "gpt_oss", "qwen3_5_text", "phi3+longrope"]
SAMPLING = Sampling(30, tuple(range(30)), seed=2)


@pytest.fixture
def rollouts(monkeypatch):
    """Those that have run, on pages of 4 tokens."""
    start, seen = decode_loop.DecodeLoop.__init__, []
    monkeypatch.setattr(scheduler, "PAGE_TOKENS", 4)
    monkeypatch.setattr(
        decode_loop.DecodeLoop, "__init__", lambda loop, *a, **k: seen.append(loop) or start(loop, *a, **k)
    )
    return seen


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    save = tiny.shaped_model if request.param in tiny.SHAPES else tiny.language_model
    return models.load(save(tmp_path_factory.mktemp("model"), request.param))


def at_a_cards_pace(monkeypatch):
    monkeypatch.setattr(decode_loop, "DEVICES_WITH_FREE_SYNCS", ())


def promised(tokens):
    (future := Future()).set_result(tokens)
    return future


@torch.no_grad()
def written_out(model, request, sampling, reply=lambda turns: None, is_stop=lambda turn: False):
    """An episode's turns and log-probs, by the model's stock forward over the whole text for each token."""
    uniforms = np.random.default_rng([sampling.seed, request.index, request.sample]).random(sampling.max_tokens, "f")
    added, turns, logprobs = [], [[]], []
    while len(added) < sampling.max_tokens:
        ids = torch.tensor([request.prompt + added])
        logits = model.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -1]
        sums = logits.softmax(0).cumsum(0)
        added.append(int((sums <= uniforms[len(added)] * sums[-1]).sum()))
        turns[-1].append(added[-1])
        logprobs.append(float(logits.log_softmax(0)[added[-1]]))
        if added[-1] in sampling.stop_ids or is_stop(turns[-1]):
            if (more := reply(turns)) is None:
                break
            added += more
            turns.append([])
    return [turn for turn in turns if turn], logprobs


@pytest.mark.parametrize(
    ("slots", "cache_tokens", "prefill_tokens", "evicts"),
    [(24, 0, 4096, False), (1, 0, 1, False), (5, 9999, 60, False), (24, 150, 4096, True), (7, 1, 40, True)],
)
@pytest.mark.parametrize(("pace", "drafts"), [("cpu", 0), ("card", None), ("cpu", 7), ("card", 3)])
def test_answers_are_the_recorded_ones_for_any_slots_pool_and_drafts(
    rollouts, monkeypatch, slots, cache_tokens, prefill_tokens, evicts, pace, drafts
):
    if pace == "card":
        at_a_cards_pace(monkeypatch)
    chunks = Chunks(rollout_rows=slots, cache_tokens=cache_tokens, prefill_tokens=prefill_tokens, draft_tokens=drafts)
    sampler = Sampler(recorded_answers.actor(), chunks)
    answers = models.answered(sampler, recorded_answers.requests())
    assert [answer.tokens for answer in answers] == RECORDED
    assert bool(rollouts[0].scheduler.evictions) == evicts
    assert rollouts[0].cache.pages[0] <= max(15, cache_tokens / 4 + 1 if cache_tokens else 15 * slots)


@pytest.mark.parametrize("pace", ["cpu", "card"])
def test_256_rows_of_spread_lengths_keep_16_slots_busy(monkeypatch, pace):
    if pace == "card":
        at_a_cards_pace(monkeypatch)
    model = recorded_answers.actor()
    monkeypatch.setattr(PagedCache, "next_logits", lambda _, token, *__: torch.zeros(token.numel(), model.vocabulary))
    sampler = Sampler(model, Chunks(rollout_rows=16))
    answers = [group[0] for group in sampler.sample([[5, 6]] * 256, Sampling(128, tuple(range(6))))]
    lengths = [len(answer.tokens) for answer in answers]
    assert min(lengths) < 5 and max(lengths) == 128
    assert sum(lengths) / 16 < sampler.decode_steps <= 1.15 * sum(lengths) / 16 + 128


def test_a_decoder_starts_at_the_cache_that_it_last_needed(rollouts, monkeypatch):
    grow, sizes = PagedCache.grow, []
    monkeypatch.setattr(
        PagedCache, "grow", lambda cache, window, pages: sizes.append(pages) or grow(cache, window, pages)
    )
    sampling = replace(SAMPLING, max_tokens=40, stop_ids=tuple(range(8)))
    sampler, requests = Sampler(recorded_answers.actor(), Chunks()), [Request([30], sampling, n) for n in range(20)]
    models.answered(sampler, requests)
    first = list(sizes)
    models.answered(sampler, requests)
    assert len(first) > 1 and sizes == [*first, first[-1]] and first[-1] <= 1.5 * rollouts[0].scheduler.pools[0].size


def tool_output(number, turns):
    return None if len(turns) == 3 else [40 + number] * ((number + len(turns)) % 4 * 3)


@pytest.mark.parametrize("way", ["roomy", "evicting", "no trees", "plain", "stop strings"])
def test_episodes_go_on_from_their_pages_as_if_written_out(model, rollouts, monkeypatch, way):
    chunks, sampling, is_stop = Chunks(rollout_rows=4), SAMPLING, lambda turn: False
    if way == "evicting":
        chunks.cache_tokens = 44
    elif way == "stop strings":  # found up to 16 steps late, so the row is cut back
        at_a_cards_pace(monkeypatch)
        is_stop = lambda turn: turn[-1] > 250  # noqa: E731
        sampling = replace(
            sampling, find_stop=lambda _, own, __: next((n + 1 for n, t in enumerate(own) if t > 250), None)
        )
    paths = {"no trees": {"prefix_trees": False}, "plain": {"decoding": "plain"}}
    monkeypatch.setattr(model, "paths", replace(model.paths, **paths.get(way, {})))
    requests = [
        Request(text, sampling, index, n) for index, text in enumerate(models.texts((1, 6, 13))) for n in range(2)
    ]
    seen = [[] for _ in requests]

    def reply(number, answer):
        seen[number].append(answer.tokens)
        return promised(tool_output(number, seen[number]))

    episodes = models.played(Sampler(model, chunks), requests, reply)
    assert max(map(len, episodes)) == 3
    if way == "evicting":
        assert rollouts[0].scheduler.evictions
    for number, (request, turns) in enumerate(zip(requests, episodes, strict=True)):
        wanted, logprobs = written_out(model, request, sampling, partial(tool_output, number), is_stop)
        assert [turn.tokens for turn in turns] == wanted
        np.testing.assert_allclose(np.concatenate([turn.logprobs for turn in turns]), logprobs, atol=1e-4, rtol=1e-4)


def test_episodes_on_the_plain_path_decode_together_wherever_their_turns_begin(actor, monkeypatch):
    model = models.load(actor)
    requests = [Request(text, SAMPLING, index) for index, text in enumerate(models.texts([5] * 40))]
    steps, tokens = {}, {}
    for decoding in ("cache", "plain"):
        model.paths = replace(model.paths, decoding=decoding)
        sampler = models.sampler(model, rollout_rows=40)
        episodes = models.played(sampler, requests, lambda number, _: promised([50] * (1 + number % 7)))
        steps[decoding], tokens[decoding] = sampler.decode_steps, [[t.tokens for t in turns] for turns in episodes]
    assert tokens["plain"] == tokens["cache"] and max(map(len, tokens["plain"])) > 3
    assert steps["plain"] <= 3 * SAMPLING.max_tokens


@pytest.mark.parametrize("decoding", ["cache", "plain"])
def test_an_answer_that_pauses_and_goes_on_is_the_unbroken_one(model, monkeypatch, decoding):
    monkeypatch.setattr(model, "paths", replace(model.paths, decoding=decoding))
    sampler, sampling = models.sampler(model, rollout_rows=3), replace(SAMPLING, stop_ids=tuple(range(12)))
    requests = [Request(text, sampling, index) for index, text in enumerate(models.texts((1, 6, 13, 2, 9)))]
    answers = dict.fromkeys(range(5))
    for round in range(1, 6):
        paused = [n for n, answer in answers.items() if not answer or answer.finish_reason == "paused"]
        episodes = {n: sampler.add(requests[n], begun=answers[n], budget=7) for n in paused}
        sampler.finish()
        answers |= {n: episode.turns[0] for n, episode in episodes.items()}
        assert all(len(a.tokens) == 7 * round for a in answers.values() if a.finish_reason == "paused")
    assert max(len(answer.tokens) for answer in answers.values()) > 14
    for request, answer in zip(requests, answers.values(), strict=True):
        (tokens,), logprobs = written_out(model, request, sampling)
        assert answer.tokens == tokens and answer.finish_reason != "paused"
        np.testing.assert_allclose(answer.logprobs, logprobs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", FAMILIES[:-1], indirect=True)  # under longrope, long and short rows decode apart
def test_a_row_that_comes_back_runs_only_its_new_tokens_and_others_decode_meanwhile(model, monkeypatch):
    monkeypatch.setattr(decode_loop, "STEPS_FOR_A_REPLY", 5)
    slow, computed = Future(), []

    def note(_, inputs, __):
        computed.append(inputs[0].numel())
        if len(computed) == 8:
            slow.set_result([50] * 7)

    requests, turns = [Request(text, SAMPLING, index) for index, text in enumerate(models.texts((40, 1)))], iter([slow])
    first_token = written_out(model, requests[0], Sampling(1, ()))[0][0][0]
    with model.model.get_input_embeddings().register_forward_hook(note):
        requests = [replace(request, sampling=Sampling(12, (first_token,))) for request in requests]
        episodes = models.played(models.sampler(model), requests, lambda *_: next(turns, None))
    assert [len(turn.tokens) for turn in episodes[0]] == [1, 4]
    assert computed[:10] == [1, 39, 2, 1, 1, 1, 1, 1, 7, 2]  # the probe, the prompt, steps, and the 7 new tokens


def test_how_long_a_tool_takes_changes_neither_the_steps_nor_a_bit_of_the_answers_in_bf16(actor):
    model = models.load(actor, torch.bfloat16)
    requests = [Request(text, SAMPLING, index) for index, text in enumerate(models.texts(range(1, 13)))]

    def played(seconds):
        def reply(number, _):
            return in_background(lambda: time.sleep(seconds * (number % 3)) or [50 + number] * 3)

        rows = []
        with model.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel())):
            episodes = models.played(models.sampler(model, rollout_rows=8), requests, reply)
        return rows, [(turn.tokens, turn.logprobs.tolist()) for turns in episodes for turn in turns]

    quick = played(0)
    assert played(0.02) == quick and len(quick[1]) > 2 * len(requests)


def test_a_rollout_that_runs_out_of_memory_goes_on_with_half_and_gives_the_same(monkeypatch):
    step, calls = Slots.step, []

    def cramped(slots, count, width):
        calls.append(count)
        if count > 6 and len(calls) > 3:
            raise torch.OutOfMemoryError
        step(slots, count, width)

    monkeypatch.setattr(Slots, "step", cramped)
    sampler = Sampler(recorded_answers.actor(), Chunks(rollout_rows=12))
    assert [own.tokens for own in models.answered(sampler, recorded_answers.requests())] == RECORDED
    assert "--rollout_batch_size 6" in log.warnings[0]
