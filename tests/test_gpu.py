"""Every CUDA path against its plain twin, with no downloads. They run on a card, and on the pretend card."""

import gc
import shutil
import weakref
from concurrent.futures import Future
from dataclasses import replace
from unittest.mock import patch

import kernel_cases
import models
import pretend_fla
import psutil
import pytest
import tiny
import torch
from pretend_card import card

from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.job import ranks
from dschat.utils.model.checks import flash
from dschat.utils.model.checks.probes import failure_of
from dschat.utils.model.families import family_of
from dschat.utils.model.fusing import fused
from dschat.utils.model.packed import Paths
from dschat.utils.model.recurrence import segments
from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.model.small_sums import kernels_pass
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack
from dschat.utils.rollout import graphs
from dschat.utils.rollout.sampling import Opening, Request, Sampling

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
IS_REAL = not card.is_installed  # the pretend card is slow, and gains nothing from real sizes
WIDE = {"hidden_size": 256 if IS_REAL else 64, "initializer_range": 0.05}
SHAPES = {family: (family, WIDE) for family in tiny.REGISTERED} | {"opt": ("opt", WIDE | {"init_std": 0.05})}
if IS_REAL:
    SHAPES["heads 256 wide"] = ("gpt_neox", WIDE | {"hidden_size": 512, "num_attention_heads": 2})
    many_heads = {"hidden_size": 48 * 64, "num_attention_heads": 48, "initializer_range": 0.01}
    SHAPES["48 heads on one KV head"] = ("gpt_bigcode", many_heads)


def relative_error(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SHAPES])
def model(request, tmp_path_factory):
    family, changes = SHAPES[request.param]
    folder = tiny.language_model(tmp_path_factory.mktemp("model"), family, **changes)
    loaded = models.load(folder, torch.bfloat16, CUDA, lora_dim=8)
    assert (loaded.paths.packing, loaded.paths.decoding) == ("varlen", "graph"), log.warnings
    assert loaded.paths.rotary_kernel == family_of(loaded.model).rotary, log.warnings
    models.move_adapters(loaded, 0.02)
    return loaded


@pytest.mark.parametrize("shape", kernel_cases.SHAPES)
@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernel(shape, splits, dtype):
    kernel_cases.compare(*shape, splits, dtype, CUDA)


@pytest.mark.parametrize("shape", kernel_cases.ROTARY_SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rotary_kernel(shape, dtype):
    kernel_cases.compare_rotary(*shape, dtype, CUDA)


@pytest.mark.parametrize("shape", kernel_cases.DELTA_SHAPES)
def test_delta_kernel(shape):
    kernel_cases.compare_delta(*shape, torch.bfloat16, CUDA)


@pytest.mark.parametrize("way", ["doubling", "fla"])
def test_delta_nets_train_alike_by_each_way(monkeypatch, way):
    if way == "fla" and IS_REAL:
        pytest.importorskip("fla")
    elif way == "fla":
        pretend_fla.install(monkeypatch)
    lengths, width = ([3000, 700, 90], 128) if IS_REAL else ([200, 70, 9], 16)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, sum(lengths), 2, width, device=CUDA, dtype=torch.bfloat16)
    decay, rate = torch.rand(2, sum(lengths), 2, device=CUDA)
    deltas = Deltas(*(tensor.clone().requires_grad_() for tensor in (query, key, value, -decay / 100, rate.bfloat16())))
    results = []
    for most_in_turn, by_fla in ((999, False), (0, way == "fla")):
        monkeypatch.setattr(segments, "MOST_GENERATIONS_IN_TURN", {"cuda": most_in_turn, "cpu": most_in_turn})
        outputs = segments.Segments(lengths, [-1, 99, -1], CUDA, by_fla).delta_rule(deltas)
        results.append([outputs.detach(), *torch.autograd.grad(outputs, deltas, value)])
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 0.03


@pytest.mark.parametrize("shape", kernel_cases.UPDATE_SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_kernels(shape, dtype):
    kernel_cases.compare_rounding(*shape, dtype, CUDA)
    assert kernels_pass(dtype, ranks.device()), log.warnings


def assert_decodes_like_the_plain_forward(model, rows, tokens, **chunks):
    prompts = models.texts([1 + row % 40 for row in range(rows)])
    chunks = {"rollout_rows": rows, "join_projections": True} | chunks
    answers = models.answer(model, prompts, Sampling(tokens, tuple(range(16))), **chunks)
    assert len({len(answer.tokens) for answer in answers}) > 1
    for prompt, answer in list(zip(prompts, answers, strict=True))[:: rows // 5]:
        wanted = models.plain_logprobs(model.model, prompt + answer.tokens, len(prompt)).detach().cpu()
        assert (torch.from_numpy(answer.logprobs) - wanted).abs().mean() < 0.05


def test_graphs_decode_what_the_plain_forward_gives_while_rows_come_and_go(model):
    rows, tokens = (160, 128) if IS_REAL else (20, 40)
    assert_decodes_like_the_plain_forward(model, rows, tokens, rollout_rows=rows // 2, cache_tokens=rows * 24)


@pytest.mark.parametrize("draft_tokens", [1, 3])
def test_graphs_keep_only_the_drafts_that_the_plain_forward_would_draw(model, draft_tokens):
    """With five tokens to choose from, many drafts are right."""
    rows, tokens = (32, 1500) if IS_REAL else (4, 24)
    prompts = [[1 + row % 4] * (1 + row) for row in range(rows)]
    requests = [Request(prompt, Sampling(tokens, ()), row) for row, prompt in enumerate(prompts)]
    with overridden(model, vocabulary=5):
        sampler = models.sampler(model, draft_tokens=draft_tokens, rollout_rows=rows - 1)
        episodes = models.played(sampler, requests, None)
    assert sampler.counts.tokens > 1.1 * sampler.counts.row_steps
    for prompt, (answer,) in list(zip(prompts, episodes, strict=True))[:: rows // 4]:
        text = torch.tensor([prompt + answer.tokens], device=CUDA)
        logprobs = model.model(text).logits[0, len(prompt) - 1 : -1, :5].float().log_softmax(1)
        wanted = logprobs.gather(1, text[0, len(prompt) :, None])[:, 0].detach().cpu()
        assert (torch.from_numpy(answer.logprobs) - wanted).abs().mean() < 0.05


def test_graphs_go_on_from_a_rows_pages_after_flash_attention_has_added_a_reply(model):
    prompts, more, reply = models.texts((3, 70)), models.texts([35])[0], Future()
    reply.set_result(more)
    requests = [Request(prompt, Sampling(80, tuple(range(100))), 0) for prompt in prompts]
    episodes = models.played(models.sampler(model), requests, lambda *_: reply)
    for text, turns in zip(prompts, episodes, strict=True):
        assert len(turns) > 1
        for turn in turns:
            wanted = models.plain_logprobs(model.model, text + turn.tokens, len(text)).detach().cpu()
            assert (torch.from_numpy(turn.logprobs) - wanted).abs().mean() < 0.08
            text += turn.tokens + more


def test_graphs_of_an_open_batch_draw_each_row_by_its_own_settings(tmp_path):
    model = models.load(tiny.language_model(tmp_path, "llama", **WIDE), torch.bfloat16, CUDA)
    sampler, (start,) = models.sampler(model, rollout_rows=3), models.texts([70])
    samplings = [Sampling(20, (), temperature=0.5), Sampling(5, (), greedy=True), Sampling(30, (), top_p=0.8)]
    episodes = []
    with sampler.kept_open(Opening(samplings[0], 200, is_mixed=True)):
        for number, sampling in enumerate(samplings):
            episodes.append(sampler.add(Request([*start, number], sampling, number)))
            sampler.step()
        earlier = episodes[1]
        episodes.append(sampler.add(Request([*start, 1, *earlier.turns[0].tokens, 7], samplings[0], 3), after=earlier))
        while sampler.is_busy:
            sampler.step()
    assert model.paths.decoding == "graph" and sampler.counts.prefilled == 70 + 6 + 6 + 1
    for episode in episodes:
        prompt, (answer,) = episode.request.prompt, episode.turns
        logits = model.model(torch.tensor([prompt + answer.tokens], device=CUDA)).logits[0, len(prompt) - 1 : -1]
        logprobs = (logits.detach().float().cpu() / answer.temperature).log_softmax(1)
        wanted = logprobs.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
        assert (torch.from_numpy(answer.logprobs) - wanted).abs().mean() < 0.05
        assert episode is not earlier or (logprobs.amax(1) - wanted).max() < 0.05


def test_graphs_replay_torchs_attention_where_triton_cannot_compile(tmp_path, monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("dschat.utils.model.kernels.decode_kernel.decode_attention", no_compiler)
    monkeypatch.setattr("dschat.utils.model.kernels.rotary_kernel.turn", no_compiler)
    model = models.load(tiny.language_model(tmp_path, "starcoder2", **WIDE), torch.bfloat16, CUDA)
    assert model.paths == Paths("varlen", sliced_head=True, decoding="cache_graph", prefix_trees=True)
    assert len(log.warnings) == 2
    assert_decodes_like_the_plain_forward(model, rows=10, tokens=20)


@pytest.mark.parametrize("is_tree", [False, True])
def test_flash_attention_and_rotary_over_packs_with_gradients(model, monkeypatch, is_tree):
    short, long, other = models.texts((2, 130, 77))
    pack, results = Pack.predicting([short, long, long[: 40 * is_tree] + other], [1] * 3, CUDA), []
    assert bool(model.tree_of(pack)) == is_tree
    for paths in (model.paths, Paths("each", sliced_head=True)):
        monkeypatch.setattr(model, "paths", paths)
        logprobs = model(pack).logprobs
        results.append(
            (logprobs.detach(), torch.cat([g.flatten() for g in models.gradients(model, logprobs.sum()).values()]))
        )
    assert all(relative_error(*pair) < 0.05 for pair in zip(*results, strict=True))


# The first five have every mechanism between them.
NEW_SHAPES = {
    "qwen3_moe": {}, "qwen3_5": {}, "gemma3": {}, "gemma4_text+shared_kv": {"global_head_dim": 512}, "gpt_oss": {},
}  # fmt: skip
if IS_REAL:
    NEW_SHAPES |= {name: {} for name in ("qwen3", "qwen3_5_moe", "qwen3_next", "gemma4", "gemma4_text+moe")}
    NEW_SHAPES |= {name: {} for name in ("granite", "mistral3", "mixtral")}


def all_experts(name):
    """In bf16, rounding sends a few tokens to other experts, and that noise would hide a fault."""
    text = tiny.SHAPES[name].get("text_config", tiny.SHAPES[name])
    count = text.get("num_experts") or text.get("num_local_experts")
    return {key: count for key in ("num_experts_per_tok", "top_k_experts") if key in text}


@pytest.mark.parametrize("name", NEW_SHAPES)
def test_todays_families_train_by_flash_attention_and_decode_in_graphs_as_transformers_does_in_fp32(tmp_path, name):
    folder = tiny.shaped_model(tmp_path, name, initializer_range=0.04, **NEW_SHAPES[name] | all_experts(name))
    model, stock = (
        models.load(folder, torch.bfloat16, CUDA),
        tiny.published_class(name).from_pretrained(folder).to(CUDA),
    )
    assert not log.warnings
    assert (model.paths.packing, model.paths.decoding, model.paths.prefix_trees) == ("varlen", "graph", True)
    short, long, other = models.texts((2, 100, 40))
    for texts in ([short, long], [short, long, long[:70] + other]):
        found = model(Pack.predicting(texts, [1] * len(texts), CUDA)).logprobs
        wanted = torch.cat([models.plain_logprobs(stock, text) for text in texts])
        assert (found - wanted).abs().mean() < 0.02
        ours, theirs = models.gradients(model.model, found.sum()), models.gradients(stock, wanted.sum(), model.model)
        assert relative_error(*(torch.cat([g.flatten() for g in own.values()]) for own in (ours, theirs))) < 0.1
        assert all(relative_error(ours[name], theirs[name]) < 0.05 for name in ours if "sinks" in name)
    assert_decodes_like_the_plain_forward(model, *(80, 64) if IS_REAL else (10, 18), rollout_rows=32 if IS_REAL else 6)


@pytest.mark.parametrize(("name", "dtype"), [("qwen3_moe", torch.bfloat16), ("gpt_oss", torch.float16)], ids=str)
def test_adapted_experts_train_and_decode_in_graphs_where_grouped_products_would_wait_too(tmp_path, name, dtype):
    folder, tuning = tiny.shaped_model(tmp_path, name, initializer_range=0.04), {"lora_dim": 3, "lora_scope": "experts"}
    model = models.load(folder, dtype, CUDA, only_lora=True, **tuning)
    assert model.paths.grouped_experts and model.paths.decoding == "graph", log.warnings
    models.move_adapters(model, 0.1)
    pack, results = Pack.predicting(models.texts([3]), [1], CUDA), []  # so that some experts get no token
    for paths in (model.paths, replace(model.paths, grouped_experts=False)):
        with overridden(model, paths=paths):
            results.append(
                torch.cat([g.flatten() for g in models.gradients(model, model(pack).logprobs.sum()).values()])
            )
    assert relative_error(*results) < 0.05
    assert_decodes_like_the_plain_forward(model, rows=10, tokens=18)


@pytest.mark.parametrize("family", ["gpt2", "starcoder2"])
@torch.no_grad()
def test_flash_attention_drops_weights_as_written_out_attention_does(tmp_path, family):
    folder = tiny.language_model(tmp_path, family, **WIDE, attention_dropout=0.1)
    assert failure_of(lambda: flash.check_flash(models.load(folder, torch.bfloat16, CUDA).train())) is None


@pytest.mark.parametrize("path", ["sliced head", "whole logits", "sampler"])
def test_logits_of_a_thousand_lose_nothing_to_bf16(tmp_path, path):
    """Pythia's share such an offset. It changes no probability, unless the logits are rounded."""

    def offset(size):
        def edit(model):
            model.base_model.final_layer_norm.weight[0], model.base_model.final_layer_norm.bias[0] = 0, size
            model.get_output_embeddings().weight[:, 0] = size

        return models.load(tiny.language_model(tmp_path / str(size), edit=edit, **WIDE), torch.bfloat16, CUDA)

    results = []
    for model in (offset(0), offset(32)):
        if path == "sampler":
            results.append(torch.tensor(models.answer(model, [[5, 6]], Sampling(4, (), greedy=True))[0].logprobs))
        else:
            model.paths = Paths() if path == "whole logits" else model.paths
            results.append(model(Pack.predicting(models.texts([30]), [1], CUDA)).logprobs)
    torch.testing.assert_close(*results, atol=5e-3, rtol=0)


def test_unfusing_restores_every_bit(model):
    before = [parameter.clone() for parameter in model.parameters() if not parameter.requires_grad]
    for size in [0.1] * (20 if IS_REAL else 1) + [0.02]:
        models.move_adapters(model, size)
        with fused(model, 2**32):
            pass
    torch.testing.assert_close([p.data for p in model.parameters() if not p.requires_grad], before, atol=0, rtol=0)


def test_a_thousand_captures_share_one_pool():
    count, sizes, pools = torch.zeros(1000, device=CUDA), [], set()
    for number in range(1000):
        graphs.run_and_capture(lambda: count.copy_(count + 1))()
        pools.add(graphs._first[0].pool())
        if number in (10, 999):
            sizes.append((torch.cuda.memory_reserved(), psutil.Process().memory_info().vms))
    assert count.unique().tolist() == [2000] and len(pools) == 1
    assert sizes[1][0] - sizes[0][0] < 2**26 and sizes[1][1] - sizes[0][1] < 2**34


@pytest.fixture(scope="module")
def on_card(store, rlhf):
    """Flags of a short step-3 run in bf16."""
    shape = WIDE | {"num_attention_heads": 2, "num_hidden_layers": 2 if IS_REAL else 1}
    return rlhf | {
        "actor_model_name_or_path": tiny.language_model(store / "card actor", **shape),
        "critic_model_name_or_path": tiny.reward_model(store / "card reward", "gpt2", **shape),
        "actor_lora_dim": 8, "dtype": "bf16", "max_answer_seq_len": 40 if IS_REAL else 5,
    }  # fmt: skip


def stages(stage, **more):
    return {"actor_zero_stage": stage, "critic_zero_stage": stage, **more}


def offloading(stage, **more):
    """On one worker, so that no other waits while CPU Adam compiles."""
    return pytest.param(stages(stage, offload=True, **more), marks=pytest.mark.xdist_group("offload"))


@pytest.mark.parametrize(
    "flags",
    [
        *map(stages, range(4)),
        offloading(2),
        offloading(3, offload_reference_model=True, offload_reward_model=True),
        {"offload_reference_model": True, "offload_reward_model": True, "enable_ema": True, "recompute_layers": 2},
        {"actor_zero_stage": 3, "only_optimize_lora": True},
        {"dtype": "fp16", "max_steps": 8},
        {"grad_accum_dtype": "fp32", "micro_batch_tokens": 64, "compile_layers": True},
        {"load_in_4bit": True},
        {"advantage_estimator": "grpo", "samples_per_prompt": 4, "per_device_generation_batch_size": 2}
        | {"stop_strings": "the"},
    ],
    ids=str,
)
def test_step_3_takes_every_fast_path_and_frees_its_engines(tmp_path, on_card, flags, capsys):
    if "load_in_4bit" in flags:
        pytest.importorskip("bitsandbytes")
    initialize, trained = zero.library().initialize, weakref.WeakSet()
    with patch.object(zero.library(), "initialize", lambda **kw: trained.add(kw["model"]) or initialize(**kw)):
        tiny.run("rlhf", **on_card | flags, output_dir=tmp_path)
    rows, out = tiny.metrics(tmp_path), capsys.readouterr().out
    assert "Triton kernel, CUDA graphs" in out and out.count("Batches: ") == out.count("flash attention"), log.warnings
    assert abs(rows[0]["kl"]) < 0.5 and rows[-1]["kl"] != 0 and rows[-1]["skipped_updates"] < len(rows)
    assert all(row["logprob_gap"] < 0.05 and row["peak_gpu_gib"] > 0 for row in rows) and rows[-1]["grad_norm"] > 0
    assert not [warning for warning in log.warnings if "check" in warning or "skipped" in warning]
    gc.collect(), gc.collect()
    assert not trained


def test_decoding_on_the_shards_samples_what_training_scores(tmp_path, on_card, capsys):
    tiny.run("rlhf", **on_card, actor_zero_stage=3, gather_actor="no", rollout_batch_size=3, output_dir=tmp_path)
    assert "decodes on its shards" in capsys.readouterr().out and not [own for own in log.warnings if "check" in own]
    assert max(tiny.metrics(tmp_path, "logprob_gap")) < 0.05


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_5_moe", {"actor_zero_stage": 3, "recompute_layers": 4, "actor_lora_module_name": "layers.,experts"}),
        ("gemma4", {"load_in_4bit": True}),
    ],
    ids=["qwen3_5_moe", "gemma4"],
)
def test_step_3_trains_an_image_text_model_with_its_tower_off_the_card(tmp_path, on_card, name, flags, capsys):
    if "load_in_4bit" in flags:
        pytest.importorskip("bitsandbytes")
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
    start = tiny.shaped_model(tmp_path / "start", name, initializer_range=0.04, **experts if name == "gemma4" else {})
    tiny.run("rlhf", **on_card | flags | {"actor_model_name_or_path": start}, output_dir=tmp_path / "out")
    assert "Triton kernel, CUDA graphs" in capsys.readouterr().out
    assert not [warning for warning in log.warnings if "check" in warning or "experts" in warning]
    assert max(tiny.metrics(tmp_path / "out", "logprob_gap")) < 0.05
    before, after = tiny.weights(start), tiny.weights(tmp_path / "out/actor")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key].bfloat16(), after[key].bfloat16()) for key in before if "vis" in key)


@pytest.mark.parametrize("flags", [{}, offloading(3)], ids=str)
def test_a_resumed_run_goes_on_as_an_unbroken_one(tmp_path, on_card, flags):
    flags = on_card | flags | {"save_steps": 1, "resume": True, "ppo_epochs": 2}
    tiny.run("rlhf", **flags, output_dir=tmp_path)
    unbroken = shutil.move(tmp_path / "actor", tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "checkpoints/step-2")
    tiny.run("rlhf", **flags, output_dir=tmp_path)
    start = {name: weight.bfloat16() for name, weight in tiny.weights(on_card["actor_model_name_or_path"]).items()}
    tiny.assert_same_training(unbroken, tmp_path / "actor", start, tolerance=0.1)


@pytest.mark.parametrize(
    ("command", "family", "flags"),
    [
        ("sft", "gpt_neox", {}),
        ("sft", "llama", {"zero_stage": 3, "recompute_layers": 1}),
        ("sft", "gemma2", {"zero_stage": 3}),
        ("reward", "gpt_bigcode", {"zero_stage": 2, "dropout": 0}),
        ("dpo", "starcoder2", {"zero_stage": 1}),
        ("dpo", "olmo2", {"lora_dim": 4, "load_in_4bit": True}),
    ],
    ids=str,
)
def test_other_steps_in_bf16_follow_fp32(tmp_path, supervised, command, family, flags):
    if "load_in_4bit" in flags:
        pytest.importorskip("bitsandbytes")
    flags = supervised | flags | {"model_name_or_path": tiny.language_model(tmp_path / "start", family, **WIDE)}
    for dtype in ("bf16", "fp32"):
        tiny.run(command, **flags | {"dtype": dtype}, output_dir=tmp_path / dtype)
    for name in ("loss", "grad_norm"):
        assert tiny.metrics(tmp_path / "bf16", name) == pytest.approx(tiny.metrics(tmp_path / "fp32", name), rel=0.05)
