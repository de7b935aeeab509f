"""Rollouts on the paged cache, against release 0.1's answers and against sampling written out in plain torch."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import models
import numpy as np
import pytest
import release_answers
import tiny
import torch

from dschat.utils import log
from dschat.utils.packing import Chunks
from dschat.utils.rollout import looks, scheduler
from dschat.utils.rollout.decoder import Decoder
from dschat.utils.rollout.paged_cache import PagedCache
from dschat.utils.rollout.sampler import Request, Sampling
from dschat.utils.rollout.slots import Slots

RELEASED = tiny.fixture_json("release-0.1/answers.json")
FAMILIES = ["gpt2", "starcoder2", "gpt_oss", "qwen3_5_text", "phi3+longrope"]
SAMPLING = Sampling(30, tuple(range(30)), seed=2)


@pytest.fixture
def rollouts(monkeypatch):
    """Those that have run, on pages of 4 tokens."""
    run, seen = looks.Rollout.run, []
    monkeypatch.setattr(scheduler, "PAGE_TOKENS", 4)
    monkeypatch.setattr(looks.Rollout, "run", lambda rollout: seen.append(rollout) or run(rollout))
    return seen


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    save = tiny.shaped_model if request.param in tiny.SHAPES else tiny.language_model
    return models.load(save(tmp_path_factory.mktemp("model"), request.param))


def at_a_cards_pace(monkeypatch):
    monkeypatch.setattr(looks, "STEPS_PER_LOOK", looks.STEPS_PER_LOOK | {"cpu": looks.STEPS_PER_LOOK["cuda"]})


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
@pytest.mark.parametrize("pace", ["cpu", "card"])
def test_answers_are_the_releases_for_any_slots_and_pool(
    rollouts, monkeypatch, slots, cache_tokens, prefill_tokens, evicts, pace
):
    if pace == "card":
        at_a_cards_pace(monkeypatch)
    chunks = Chunks(rollout_rows=slots, cache_tokens=cache_tokens, prefill_tokens=prefill_tokens)
    decoder = Decoder(release_answers.actor(), chunks, tiny.CPU)
    answers = decoder.generate(release_answers.requests(), release_answers.SAMPLING)
    assert [answer.tokens for answer in answers] == RELEASED
    assert bool(rollouts[0].scheduler.evictions) == evicts
    assert rollouts[0].cache.pages[0] <= max(15, cache_tokens / 4 + 1 if cache_tokens else 15 * slots)


def test_the_released_wave_and_cache_still_decode():
    from dschat.utils.rollout.cache import KVCache
    from dschat.utils.rollout.wave import Wave

    model, requests = release_answers.actor().requires_grad_(False), release_answers.requests()
    wave = Wave(model, requests, release_answers.SAMPLING, tiny.CPU)
    wave.prefill(50, int), wave.step()
    assert [answer.tokens for answer in wave.decode(int, use_graph=False)] == RELEASED

    (short, long), cache = models.texts((4, 11)), KVCache(model, rows=3, capacity=12)
    cache.prefill([short[:-1], long[:-1]], [[0, 1], [2]], tiny.CPU)
    cache.keep(2, moved_from=torch.tensor([2]), moved_to=torch.tensor([0]))
    logits = cache.next_logits(torch.tensor([long[-1], short[-1]]), torch.tensor([10, 3]), span=11)
    wanted = [model.model(torch.tensor([text])).logits[0, -1] for text in (long, short)]
    torch.testing.assert_close(logits, torch.stack(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pace", ["cpu", "card"])
def test_256_rows_of_spread_lengths_keep_16_slots_busy(monkeypatch, pace):
    if pace == "card":
        at_a_cards_pace(monkeypatch)
    model = release_answers.actor()
    monkeypatch.setattr(PagedCache, "next_logits", lambda _, token, *__: torch.zeros(len(token), model.vocabulary))
    decoder = Decoder(model, Chunks(rollout_rows=16), tiny.CPU)
    answers = decoder.generate([Request([5, 6], index) for index in range(256)], Sampling(128, tuple(range(6))))
    lengths = [len(answer.tokens) for answer in answers]
    assert min(lengths) < 5 and max(lengths) == 128
    assert sum(lengths) / 16 < decoder.steps <= 1.15 * sum(lengths) / 16 + 128


def test_a_decoder_starts_at_the_cache_that_it_last_needed(rollouts, monkeypatch):
    grow, sizes = PagedCache.grow, []
    monkeypatch.setattr(
        PagedCache, "grow", lambda cache, window, pages: sizes.append(pages) or grow(cache, window, pages)
    )
    decoder, requests = Decoder(release_answers.actor(), Chunks(), tiny.CPU), [Request([30], n) for n in range(20)]
    decoder.generate(requests, replace(SAMPLING, max_tokens=40, stop_ids=tuple(range(8))))
    first = list(sizes)
    decoder.generate(requests, replace(SAMPLING, max_tokens=40, stop_ids=tuple(range(8))))
    assert len(first) > 1 and sizes == [*first, first[-1]] and first[-1] <= 1.5 * rollouts[0].scheduler.pools[0].size


def tool_output(number, turns):
    return None if len(turns) == 3 else [40 + number] * ((number + len(turns)) % 4 * 3)


@pytest.mark.parametrize("way", ["roomy", "evicting", "no trees", "plain", "stop strings"])
def test_episodes_go_on_from_their_pages_as_if_written_out(model, rollouts, monkeypatch, way):
    requests = [Request(text, index, n) for index, text in enumerate(models.texts((1, 6, 13))) for n in range(2)]
    chunks, sampling, is_stop = Chunks(rollout_rows=4), SAMPLING, lambda turn: False
    if way == "evicting":
        chunks.cache_tokens = 44
    elif way == "stop strings":  # found up to 16 steps late, so the row is cut back
        at_a_cards_pace(monkeypatch)
        is_stop = lambda turn: turn[-1] > 250  # noqa: E731
        sampling = replace(sampling, find_stop=lambda _, own: next((n + 1 for n, t in enumerate(own) if t > 250), None))
    paths = {"no trees": {"prefix_trees": False}, "plain": {"decoding": "plain"}}
    monkeypatch.setattr(model, "paths", replace(model.paths, **paths.get(way, {})))
    seen = [[] for _ in requests]

    def reply(number, answer):
        seen[number].append(answer.tokens)
        return promised(tool_output(number, seen[number]))

    episodes = Decoder(model, chunks, tiny.CPU).converse(requests, sampling, reply)
    assert max(map(len, episodes)) == 3
    if way == "evicting":  # where every layer slides, the rows never outgrow this pool
        assert bool(rollouts[0].scheduler.evictions) == (0 in rollouts[0].cache.pages)
    for number, (request, turns) in enumerate(zip(requests, episodes, strict=True)):
        wanted, logprobs = written_out(model, request, sampling, partial(tool_output, number), is_stop)
        assert [turn.tokens for turn in turns] == wanted
        np.testing.assert_allclose(np.concatenate([turn.logprobs for turn in turns]), logprobs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", FAMILIES[:-1], indirect=True)  # under longrope, long and short rows decode apart
def test_a_row_that_comes_back_runs_only_its_new_tokens_and_others_decode_meanwhile(model):
    slow, computed = Future(), []

    def note(_, inputs, __):
        computed.append(inputs[0].numel())
        if len(computed) == 8:
            slow.set_result([50] * 7)

    requests, turns = [Request(text, index) for index, text in enumerate(models.texts((40, 1)))], iter([slow])
    first_token = written_out(model, requests[0], Sampling(1, ()))[0][0][0]
    with model.model.get_input_embeddings().register_forward_hook(note):
        episodes = Decoder(model, Chunks(), tiny.CPU).converse(
            requests, Sampling(12, (first_token,)), lambda *_: next(turns, promised(None))
        )
    assert [len(turn.tokens) for turn in episodes[0]] == [1, 4]
    assert computed[:10] == [1, 39, 2, 1, 1, 1, 1, 1, 7, 2]  # the probe, the prompt, steps, and the 7 new tokens


def test_a_rollout_that_runs_out_of_memory_goes_on_with_half_and_gives_the_same(monkeypatch):
    step, calls = Slots.step, []

    def cramped(slots, count):
        calls.append(count)
        if count > 6 and len(calls) > 3:
            raise torch.OutOfMemoryError
        step(slots, count)

    monkeypatch.setattr(Slots, "step", cramped)
    decoder = Decoder(release_answers.actor(), Chunks(rollout_rows=12), tiny.CPU)
    assert [own.tokens for own in decoder.generate(release_answers.requests(), release_answers.SAMPLING)] == RELEASED
    assert "--rollout_batch_size 6" in log.warnings[0]
