import models
import pytest
import tiny
import torch
from models import Operations
from transformers import TopPLogitsWarper

from dschat.utils.rollout.projections import joined_projections
from dschat.utils.rollout.sampling import Request, Sampling, least_in_nucleus

PROMPTS = models.texts((1, 13, 4, 9, 9))


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in tiny.REGISTERED | tiny.UNREGISTERED), ("gpt_neox", {"use_parallel_residual": False})],
)
def test_greedy_rollouts_equal_generate_before_and_after_adapters_move(tmp_path, family, changes):
    model = models.load(tiny.language_model(tmp_path, family, **changes), lora_dim=4)
    assert model.paths.decoding == ("plain" if family in ("bloom", "gemma2") else "cache")
    for _ in range(2):
        chunks = {"rollout_rows": 3, "prefill_tokens": 12, "join_projections": True}
        answers = models.answer(model, PROMPTS, Sampling(10, (0,), greedy=True), **chunks)
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            ids = torch.tensor([prompt])
            wanted = model.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, pad_token_id=0)[
                0
            ].tolist()
            assert prompt + answer.tokens == wanted
            plain = models.plain_logprobs(model.model, wanted, len(prompt))
            torch.testing.assert_close(torch.from_numpy(answer.logprobs), plain.detach(), atol=1e-4, rtol=1e-4)
        models.move_adapters(model)


def test_samples_depend_on_neither_the_chunks_nor_the_path(actor):
    model, sampling = models.load(actor), Sampling(12, (0,), seed=3, top_k=50, top_p=0.95)
    wanted = [answer.tokens for answer in models.answer(model, PROMPTS, sampling)]
    assert len({len(tokens) for tokens in wanted}) > 1
    assert [
        answer.tokens for answer in models.answer(model, PROMPTS, sampling, rollout_rows=2, prefill_tokens=1)
    ] == wanted
    model.paths = type(model.paths)()
    assert [answer.tokens for answer in models.answer(model, PROMPTS, sampling, rollout_rows=3)] == wanted


def test_several_samples_prefill_their_prompt_once(actor):
    model, sampling, seen = models.load(actor), Sampling(6, (), seed=1), []
    requests = [Request(prompt, sampling, index, n) for index, prompt in enumerate(PROMPTS[:3]) for n in range(4)]
    alone = [answer.tokens for answer in models.answered(models.sampler(model, rollout_rows=1), requests)]
    model.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    assert [answer.tokens for answer in models.answered(models.sampler(model), requests)] == alone
    assert seen[1] == 12 + 3 and len(set(map(tuple, alone))) == 12


@pytest.mark.parametrize("family", ["gpt_neox", "starcoder2"])
def test_a_dozen_rows_prefill_their_system_prompt_once_and_decode_as_the_plain_forward(tmp_path, family):
    def with_biases(model):
        for name, parameter in model.named_parameters():
            parameter.add_(name.endswith("bias") * 0.1 * torch.randn_like(parameter))

    model, seen = models.load(tiny.language_model(tmp_path, family, edit=with_biases), lora_dim=4), []
    models.move_adapters(model)
    prompts = [PROMPTS[1] + [own] * (1 + own % 3) for own in range(12)]
    model.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    answers = models.answer(model, prompts, Sampling(5, ()))
    assert seen[1:3] == [13 + 12, 12]
    for prompt, answer in zip(prompts, answers, strict=True):
        plain = models.plain_logprobs(model.model, prompt + answer.tokens, len(prompt))
        torch.testing.assert_close(torch.from_numpy(answer.logprobs), plain.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, [0.1, 0.4, 0.2, 0.3]), ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]), ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9])],
)
def test_draws_follow_the_distribution_and_skip_ids_that_are_no_token(options, wanted):
    logits, uniform = (
        torch.tensor([0.1, 0.4, 0.2, 0.3, 99]).log().expand(1000, -1) * 2,
        torch.arange(1000)[:, None] / 1000,
    )
    tokens, logprobs = Sampling(1, (), temperature=2.0, **options).draw(logits, uniform, vocabulary=4)
    assert (tokens[:, 0].bincount(minlength=5) / 1000).tolist() == pytest.approx([*wanted, 0], abs=2e-3)
    torch.testing.assert_close(logprobs.exp(), torch.tensor([0.1, 0.4, 0.2, 0.3])[tokens])


@pytest.mark.parametrize("top_p", [1e-20, 0.1, 0.5, 0.9, 0.999])
def test_top_p_keeps_the_tokens_that_transformers_keeps_and_sorts_nothing(top_p):
    torch.manual_seed(0)
    logits = torch.randn(60, 3000) * torch.logspace(-2, 2, 60)[:, None]
    probs = logits.softmax(1)
    with Operations() as operations:
        kept = probs >= least_in_nucleus(probs, top_p)
    wanted = TopPLogitsWarper(top_p)(None, probs.double().log()).isfinite()
    assert torch.equal(kept, probs >= probs.where(wanted, 1).amin(1, keepdim=True))  # equal ones stay together
    assert not {"sort", "topk"} & set(operations.names)


@pytest.mark.parametrize("family", tiny.REGISTERED)
@torch.no_grad()
def test_decode_step_reads_nothing_on_the_host(tmp_path, family):
    """A meta tensor has no values, so any read of one raises."""
    model, meta = (
        models.load(tiny.language_model(tmp_path, family, pad_token_id=1), lora_dim=2).to("meta"),
        torch.device("meta"),
    )
    slots = models.loaded_slots(model, PROMPTS, Sampling(4, (0, 5), top_k=9, top_p=0.9), meta)
    with Operations() as operations:
        slots.step(5)
    assert "searchsorted" in operations.names
    assert not {"_local_scalar_dense", "nonzero", "lift_fresh"} & set(operations.names)


@torch.no_grad()
def test_joining_saves_two_products_a_layer_and_finished_rows_touch_only_the_scratch_page(tmp_path):
    model = models.load(tiny.language_model(tmp_path, "llama"))
    slots = models.loaded_slots(model, PROMPTS, Sampling(4, tuple(range(304))), tiny.CPU)
    with Operations() as apart:
        slots.step(5)
    keys = next(iter(slots.cache.stored.values()))[0]
    before = keys.clone()
    with joined_projections(model), Operations() as joined:
        slots.step(5)
    assert apart.names.count("mm") - joined.names.count("mm") == 4
    assert torch.equal(keys[1:], before[1:]) and not torch.equal(keys[0], before[0])


def test_matrices_past_the_budget_stay_unfused_and_decode_the_same(actor, capsys):
    model, sampling = models.load(actor, lora_dim=4), Sampling(8, (), greedy=True)
    models.move_adapters(model)
    wanted = [answer.tokens for answer in models.answer(model, PROMPTS, sampling)]
    assert [answer.tokens for answer in models.answer(model, PROMPTS, sampling, fuse_bytes=9000)] == wanted
    assert "decode unfused" in capsys.readouterr().out
