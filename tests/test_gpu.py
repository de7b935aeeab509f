"""Every CUDA path against its plain twin, with no downloads: bash scripts/test.sh -m gpu"""

import kernel_cases
import models
import pytest
import tiny
import torch

from dschat.utils import log
from dschat.utils.data.packing import Pack
from dschat.utils.model.families import family_of
from dschat.utils.model.fusing import fused
from dschat.utils.model.packed import Paths
from dschat.utils.rollout.sampler import Sampling

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
WIDE = {"hidden_size": 256, "initializer_range": 0.05}
SHAPES = {family: (family, WIDE) for family in tiny.REGISTERED} | {
    "opt": ("opt", WIDE | {"init_std": 0.05}),
    "heads 256 wide": ("gpt_neox", WIDE | {"hidden_size": 512, "num_attention_heads": 2}),
    "48 heads on one KV head": (
        "gpt_bigcode",
        {"hidden_size": 48 * 64, "num_attention_heads": 48, "initializer_range": 0.01},
    ),
}


def relative_error(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


@pytest.fixture(params=SHAPES)
def model(request, tmp_path):
    family, changes = SHAPES[request.param]
    loaded = models.load(tiny.language_model(tmp_path, family, **changes), torch.bfloat16, CUDA, lora_dim=8)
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


def test_graphs_decode_what_the_plain_forward_gives_while_rows_finish(model):
    prompts = models.texts([1 + row % 40 for row in range(160)])
    answers = models.answer(model, prompts, Sampling(128, tuple(range(8))), rollout_rows=160, join_projections=True)
    assert len({len(answer.tokens) for answer in answers}) > 1
    for prompt, answer in list(zip(prompts, answers, strict=True))[::8]:
        wanted = models.plain_logprobs(model.model, prompt + answer.tokens, len(prompt)).detach().cpu()
        assert (torch.from_numpy(answer.logprobs) - wanted).abs().mean() < 0.05


def test_flash_attention_and_rotary_over_packs_with_gradients(model):
    pack, results = Pack.predicting(models.texts((2, 130, 77)), [1] * 3, CUDA), []
    for paths in (model.paths, Paths("each", sliced_head=True)):
        model.paths = paths
        logprobs = model(pack).logprobs
        results.append(
            (logprobs.detach(), torch.cat([g.flatten() for g in models.gradients(model, logprobs.sum()).values()]))
        )
    assert all(relative_error(*pair) < 0.05 for pair in zip(*results, strict=True))


def test_unfusing_restores_every_bit(model):
    before = [parameter.clone() for parameter in model.parameters() if not parameter.requires_grad]
    for _ in range(20):
        models.move_adapters(model, 0.1)
        with fused(model, 2**32):
            pass
    torch.testing.assert_close([p.data for p in model.parameters() if not p.requires_grad], before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        *({"actor_zero_stage": stage, "critic_zero_stage": stage} for stage in range(4)),
        *({"actor_zero_stage": stage, "critic_zero_stage": stage, "offload": True} for stage in (2, 3)),
        {"offload_reference_model": True, "offload_reward_model": True, "enable_ema": True, "recompute_layers": 2},
        {"actor_zero_stage": 3, "only_optimize_lora": True},
        {"dtype": "fp16", "max_steps": 12},
        {"grad_accum_dtype": "fp32", "micro_batch_tokens": 64},
        {"compile_layers": True},
        {"load_in_4bit": True},
        {
            "advantage_estimator": "grpo",
            "samples_per_prompt": 4,
            "per_device_generation_batch_size": 2,
            "stop_strings": "the",
        },
    ],
    ids=str,
)
def test_three_updates(tmp_path, rlhf, flags, capsys):
    if "load_in_4bit" in flags:
        pytest.importorskip("bitsandbytes")
    family, changes = SHAPES["heads 256 wide"]
    own = {"actor_model_name_or_path": tiny.language_model(tmp_path / "start", family, **changes), "actor_lora_dim": 8}
    own |= {
        "critic_model_name_or_path": tiny.reward_model(tmp_path / "reward", "gpt2", **WIDE),
        "max_answer_seq_len": 40,
    }
    tiny.run("rlhf", **rlhf | own | {"dtype": "bf16", "max_steps": 3, "output_dir": tmp_path / "out"} | flags)
    rows = tiny.metrics(tmp_path / "out")
    assert "Triton kernel, CUDA graphs" in capsys.readouterr().out, log.warnings
    assert abs(rows[0]["kl"]) < 0.5 and rows[-1]["kl"] != 0 and rows[-1]["skipped_updates"] < len(rows)
    assert all(row["logprob_gap"] < 0.05 and row["peak_gpu_gib"] > 0 for row in rows)
    assert not [warning for warning in log.warnings if "check" in warning or "skipped" in warning]


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_other_steps_in_bf16_follow_fp32(tmp_path, supervised, command):
    for dtype in ("bf16", "fp32"):
        tiny.run(command, **supervised | {"dtype": dtype, "max_steps": 3, "output_dir": tmp_path / dtype})
    assert tiny.metrics(tmp_path / "bf16", "loss") == pytest.approx(tiny.metrics(tmp_path / "fp32", "loss"), abs=0.1)
