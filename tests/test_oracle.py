"""Whole runs against the oracle: every gradient and every weight, after each update.

Runs are started by their flags, and watched where they hand their models to DeepSpeed, so nothing here depends on how
dschat is laid out inside.
"""

import random
from collections import defaultdict
from dataclasses import fields
from functools import cache
from types import SimpleNamespace

import deepspeed
import oracle
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dschat.recipes import RECIPES
from dschat.utils import log
from dschat.utils.rollout.sampling import Sampling

VOCABULARY = 24
TUNING = {"weight_decay": 0, "lora_dim": 0, "lora_module_name": "layers.", "lora_learning_rate": 1e-5}
# The defaults, as the manual gives them.
EVERY_STEP = {
    "gradient_accumulation_steps": 1, "lr_scheduler_type": "cosine", "num_warmup_steps": 0, "warmup_ratio": None,
    "max_grad_norm": 1.0, "adam_betas": [0.9, 0.95], "lora_alpha": 32, "only_optimize_lora": True, "max_steps": None,
}  # fmt: skip
SUPERVISED = EVERY_STEP | TUNING | {
    "learning_rate": 2e-5, "per_device_train_batch_size": 16, "max_seq_len": 512, "num_train_epochs": 1,
    "dropout": None, "lora_learning_rate": 2e-4,
}  # fmt: skip
DPO_RATES = {"learning_rate": 1e-6, "lora_learning_rate": 1e-5}
PREFERENCES = {"preference_loss": "dpo", "sft_weight": 0, "simpo_gamma": 0.5}
PREFERENCES |= {"desirable_weight": None, "undesirable_weight": None}
DEFAULTS = {
    "sft": SUPERVISED | {"answer_only_loss": False, "loss_on": "assistant"},
    "reward": SUPERVISED | {"learning_rate": 5e-5},
    "dpo": SUPERVISED | {"beta": 0.1, "label_smoothing": 0, "dropout": 0} | DPO_RATES | PREFERENCES,
    "rlhf": EVERY_STEP | {f"{role}_{name}": value for role in ("actor", "critic") for name, value in TUNING.items()} | {
        "actor_learning_rate": 9.65e-6, "critic_learning_rate": 5e-6, "value_head_learning_rate": 1e-3,
        "num_warmup_steps": 100, "critic_warmup_steps": 0, "per_device_generation_batch_size": 16,
        "per_device_training_batch_size": 16, "generation_batches": 1, "samples_per_prompt": 1, "ppo_epochs": 1,
        "max_answer_seq_len": 256, "seed": 1234, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "greedy": False,
        "advantage_estimator": "gae", "kl_ctl": 0.1, "target_kl": None, "clip_reward_value": None, "gamma": 1.0,
        "missing_eos_penalty": None, "cliprange": 0.2, "cliprange_value": 0.2, "lam": None, "whiten_advantages": False,
        "unsupervised_dataset_name": None, "unsup_coef": 27.8, "reward_function": None,
        "critic_model_name_or_path": None, "teacher_model_name_or_path": None, "reward_weights": None,
        "overlong_tokens": 0, "advantage_scale": "group", "policy_loss": "ppo", "cliprange_high": None,
        "sampler_weight_cap": None,
    },
}  # fmt: skip
# Flags that choose the text, or where and in what pieces the work is done, or what is written. Other tests have them.
NOT_IN_THE_MATHS = """
    data_path eval_data_path sft_only_data_path data_split data_output_path data_encoding prompt_column chosen_column
    rejected_column prompt_template split_special_tokens seed max_prompt_seq_len stop_strings eos_token add_eot_token
    eot_token unsupervised_dataset_config_name num_train_epochs enable_test_mode test_stop_step
    model_name_or_path actor_model_name_or_path tokenizer_name_or_path critic_tokenizer_name_or_path reward_label
    trust_remote_code actor_dropout critic_dropout load_in_4bit dtype grad_accum_dtype
    zero_stage actor_zero_stage critic_zero_stage offload offload_reference_model offload_reward_model compile_layers
    micro_batch_tokens recompute_layers rollout_batch_size gather_actor gpu_memory_gib host_memory_gib skip_memory_check
    output_dir save_format save_steps save_total_limit resume max_runtime stall_timeout reward_timeout enable_ema
    per_device_eval_batch_size eval_interval eval_iters eval_steps eval_prompts save_rollouts print_loss print_answers
    print_answers_interval enable_tensorboard tensorboard_path enable_wandb local_rank deepspeed deepspeed_config
    status_file prompt_format system_prompt chat_template chat_template_kwargs long_rows keep_best reward_workers
    reward_retries eval_samples tools environment max_turns tool_timeout tool_workers train_experts
    hold_out label_column template_date save_minutes lora_start answer_only_loss response_template episode_threads
    draft_tokens gpus offload_inputs tile_tokens keep min_score
    judge_model judge_url judge_rubric judge_timeout judge_retries judge_concurrency
    agent agent_timeout max_episode_tokens
"""
WITH_A_TEST_OF_THEIR_OWN = {"round_tokens", "rope_scaling"}

ROWS = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "dropout": 0, "learning_rate": 3e-3}
ADAM = {"max_grad_norm": 0.05, "adam_betas": [0.5, 0.7], "lr_scheduler_type": "linear"}
IN_FULL = ROWS | ADAM | {"num_train_epochs": 4, "num_warmup_steps": 1, "weight_decay": 0.5, "max_seq_len": 7}
LORA = {"lora_dim": 2, "lora_alpha": 6, "lora_module_name": "mlp", "lora_learning_rate": 2e-2}
ONLY_LORA = ROWS | LORA | {"max_steps": 4, "warmup_ratio": 0.25, "only_optimize_lora": True, "max_grad_norm": 0}
ROLLOUTS = {"max_answer_seq_len": 6, "num_warmup_steps": 0, "max_steps": 2, "actor_learning_rate": 1e-2}
SIXES = ROLLOUTS | {"per_device_generation_batch_size": 6, "per_device_training_batch_size": 6}
PPO = SIXES | {"critic_model_name_or_path": "<scorer>", "critic_learning_rate": 1e-2}
GROUPS = ROLLOUTS | {"per_device_generation_batch_size": 3, "per_device_training_batch_size": 12, "kl_ctl": 0.5}
GROUPS |= {"samples_per_prompt": 4, "reward_function": "<function>"}
FLAT = {"kl_ctl": 0, "max_answer_seq_len": 2, "actor_weight_decay": 0.5}  # so short that few answers score
REUSED = GROUPS | {"advantage_estimator": "grpo", "ppo_epochs": 2, "max_steps": 4}
TWO_FUNCTIONS = {"reward_function": "<functions>", "reward_weights": [0.5, -2]}
TEACHER = {"teacher_model_name_or_path": "<teacher>", "temperature": 0.8}
SAMPLER_ERROR = 0.4
CASES = {
    "sft": ("sft", IN_FULL | {"loss_on": "all"}),
    "sft lora": ("sft", ONLY_LORA),
    "sft lora and the rest": ("sft", ONLY_LORA | {"only_optimize_lora": False}),
    "reward": ("reward", IN_FULL),
    "reward lora": ("reward", ONLY_LORA | {"max_grad_norm": 1.0}),
    "reward lora and the rest": ("reward", ONLY_LORA | {"only_optimize_lora": False}),
    "dpo": ("dpo", IN_FULL | {"beta": 0.7, "label_smoothing": 0.2}),
    "dpo lora": ("dpo", ONLY_LORA | {"only_optimize_lora": False, "max_grad_norm": 1.0}),
    "dpo only lora": ("dpo", ONLY_LORA | ADAM),
    "dpo with sft": ("dpo", IN_FULL | {"sft_weight": 0.3}),
    "normalized": ("dpo", IN_FULL | {"preference_loss": "normalized", "beta": 3}),
    "ipo": ("dpo", IN_FULL | {"preference_loss": "ipo", "beta": 2}),
    "simpo": ("dpo", IN_FULL | {"preference_loss": "simpo", "beta": 2, "simpo_gamma": 1.5, "label_smoothing": 0.1}),
    "kto": ("dpo", ROWS | {
        "preference_loss": "kto", "beta": 0.5, "desirable_weight": 2, "undesirable_weight": 0.7, "sft_weight": 0.2,
        "per_device_train_batch_size": 6, "max_steps": 4, "data_split": None,
    }),
    "ppo waiting": ("rlhf", PPO | {"generation_batches": 2, "cliprange": 0.05, "greedy": True}),
    "ppo": ("rlhf", PPO),
    "ppo reused": ("rlhf", PPO | ADAM | {
        "ppo_epochs": 2, "cliprange": 0.05, "cliprange_value": 0.05, "gamma": 0.9, "lam": 0.7, "kl_ctl": 0.4,
        "temperature": 0.7, "top_k": 12, "top_p": 0.9, "seed": 5, "whiten_advantages": True, "clip_reward_value": 2.5,
        "missing_eos_penalty": 1.5, "actor_weight_decay": 0.5, "critic_weight_decay": 0.8, "max_steps": 4,
        "reward_function": "<function>",
    }),
    "ppo lora": ("rlhf", PPO | {
        "actor_lora_dim": 2, "actor_lora_module_name": "mlp", "actor_lora_learning_rate": 2e-2, "lora_alpha": 6,
        "critic_lora_dim": 3, "critic_lora_module_name": "self_attn", "critic_lora_learning_rate": 3e-2,
        "per_device_generation_batch_size": 3, "per_device_training_batch_size": 3, "gradient_accumulation_steps": 2,
        "unsupervised_dataset_name": "<text>", "unsup_coef": 0.6, "only_optimize_lora": False,
    }),
    "ppo value head": ("rlhf", SIXES | {
        "reward_function": "<function>", "value_head_learning_rate": 2e-2, "critic_warmup_steps": 1, "target_kl": 9,
        "max_steps": 4,
    }),
    "rloo": ("rlhf", GROUPS | {"advantage_estimator": "rloo"}),
    "grpo": ("rlhf", GROUPS | {"advantage_estimator": "grpo"}),
    "grpo lora": ("rlhf", GROUPS | {
        "advantage_estimator": "grpo", "actor_lora_dim": 2, "actor_lora_learning_rate": 0.01,
        "kl_ctl": 0, "warmup_ratio": 0.25, "max_steps": 3, "max_grad_norm": 0.01,
    }),
    "rloo larger than the budget": ("rlhf", GROUPS | {"advantage_estimator": "rloo", "micro_batch_tokens": 20}),
    "grpo flat": ("rlhf", GROUPS | FLAT | {"advantage_estimator": "grpo", "max_steps": 6}),
    "rloo flat reused": ("rlhf", GROUPS | FLAT | {"advantage_estimator": "rloo", "ppo_epochs": 2, "max_steps": 4}),
    "higher clip": ("rlhf", REUSED | {"cliprange": 0.02, "cliprange_high": 0.3, "sampler_weight_cap": 1.5}),
    "gspo": ("rlhf", REUSED | {"policy_loss": "gspo", "cliprange": 0.1, "cliprange_high": 0.3, "overlong_tokens": 3}),
    "cispo": ("rlhf", REUSED | {"policy_loss": "cispo", "cliprange_high": 0.1, "advantage_scale": "none"}),
    "grpo unscored": ("rlhf", GROUPS | TWO_FUNCTIONS | {"advantage_estimator": "grpo"}),
    "ppo unscored": ("rlhf", SIXES | TWO_FUNCTIONS | {"whiten_advantages": True}),
    "teacher and flat groups": ("rlhf", REUSED | FLAT | TEACHER | {"seed": 3}),
    "teacher and ppo": ("rlhf", PPO | TEACHER | {"whiten_advantages": True}),
    "teacher alone": ("rlhf", SIXES | TEACHER | {"advantage_estimator": "grpo", "kl_ctl": 0}),
}  # fmt: skip


def low_words(words):
    return 1.5 * sum(word < 4 for word in words)


def two_that_may_pass(words):
    return [low_words(words) if sum(words) % 2 else None, len(words) if sum(words) % 4 == 1 else None]


def as_text(words):
    return "".join(f" w{word}" for word in words)


def as_words(text):
    return [int(word[1:]) for word in text.split()]


def make_world(folder, family="llama", system=(), dtype=torch.float32, **shape):
    """Each word is one token, so the texts that a run writes down give back its tokens."""
    draw = random.Random(0)
    words = Tokenizer(models.WordLevel({"<eos>": 0} | {f"w{n}": n for n in range(1, VOCABULARY)}, "<eos>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    policy = tiny.language_model(folder / "policy", family, dtype=dtype, vocab_size=VOCABULARY, **shape)
    scorer = tiny.reward_model(
        folder / "scorer", family, scale=1.5, dschat={"closing_text": ""}, vocab_size=VOCABULARY, **shape
    )
    teacher = tiny.language_model(folder / "teacher", "gpt2", vocab_size=VOCABULARY)
    for model in (policy, scorer, teacher):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (folder / model / name).unlink()
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(model)

    def some(least, most):
        return draw.choices(range(1, VOCABULARY), k=draw.randint(least, most))

    rows = [([*system, *some(1, 4)], [1, 2, *some(0, 4)], [1, 3, *some(0, 4)]) for _ in range(6)]
    blocks = [some(10, 10) for _ in range(6)]
    (folder / "text.txt").write_text("".join(as_text(block) + "\n" for block in blocks))
    (folder / "f.py").write_text(
        "def f(answers): return [1.5 * sum(int(word[1:]) < 4 for word in answer.split()) for answer in answers]\n"
        "def total(text): return sum(int(word[1:]) for word in text.split())\n"
        "def odd(completions): return [f([text])[0] if total(text) % 2 else None for text in completions]\n"
        "def rare(solution_str): return len(solution_str.split()) if total(solution_str) % 4 == 1 else None\n"
    )
    columns = [dict(zip(("prompt", "chosen", "rejected"), map(as_text, row), strict=True)) for row in rows]
    data = tiny.write_jsonl(folder / "rows.jsonl", columns)
    paths = {"<scorer>": scorer, "<function>": f"{folder}/f.py:f", "<text>": folder / "text.txt"}
    paths |= {"<teacher>": teacher, "<functions>": [f"{folder}/f.py:odd", f"{folder}/f.py:rare"]}
    return SimpleNamespace(folder=folder, policy=policy, paths=paths, rows=rows, blocks=blocks, data=data)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Llama has no biases whose gradient is only rounding, which Adam would blow up."""
    return make_world(tmp_path_factory.mktemp("oracle"), attention_dropout=0.3, hidden_size=16, intermediate_size=24)


def watch_engines(monkeypatch):
    """For each model that trains: its first weights, then each update's gradients and the weights after it."""
    initialize, watched = deepspeed.initialize, []

    def watching(*, model, optimizer, **options):
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        history = []

        def weights():
            return {name: parameter.detach().clone() for name, parameter in trained.items()}

        def note(*_):
            history.append({"gradients": {name: p.grad.clone() for name, p in trained.items()}, "weights": weights()})

        optimizer.register_step_post_hook(note)
        watched.append((weights(), history))
        return initialize(model=model, optimizer=optimizer, **options)

    monkeypatch.setattr(deepspeed, "initialize", watching)
    return watched


def assert_agree(found, wanted, starts):
    assert found.keys() == wanted.keys()
    for role in found:
        assert len(found[role]) == len(wanted[role]) >= 2
        for number, (ours, theirs) in enumerate(zip(found[role], wanted[role], strict=True), 1):
            assert ours["weights"].keys() == theirs["weights"].keys()
            for name, start in starts[role].items():
                where = f"{role}, update {number}, {name}"
                gradient, weight = theirs["gradients"][name], theirs["weights"][name]
                assert (ours["gradients"][name] - gradient).norm() <= 2e-3 * gradient.norm() + 1e-6, where
                assert (ours["weights"][name] - weight).norm() <= 1e-2 * (weight - start).norm(), where


def sampled(folder, answer_tokens):
    rollouts = defaultdict(list)
    for row in tiny.read_jsonl(folder / "rollouts.jsonl"):
        rollouts[row["step"]].append((as_words(row["prompt"]), [*as_words(row["answer"]), oracle.EOS][:answer_tokens]))
    return rollouts


def flags_in(world, command, changed):
    """Those that say where things are, and the changed ones with their paths filled in."""
    changed = {name: world.paths.get(str(value), value) for name, value in changed.items()}
    given = {"data_path": world.data, "eval_data_path": world.data, "data_output_path": world.folder / "cache"}
    if command == "rlhf":
        given |= {"actor_model_name_or_path": world.policy, "data_split": "0,0,1", "max_prompt_seq_len": 4}
        return given | {"save_rollouts": True, "rollout_batch_size": 5}, changed
    model = world.paths["<scorer>"] if command == "reward" else world.policy
    given |= {"model_name_or_path": model, "data_split": "1,0,0" if command == "sft" else "0,1,0"}
    return given, {"max_seq_len": 64} | changed


def oracles_updates(world, command, flags, folder, starts, answer_tokens):
    flags = SimpleNamespace(**DEFAULTS[command] | flags, sampler_error=SAMPLER_ERROR)
    if command != "rlhf":
        return getattr(oracle, command)(flags, world.rows, starts)
    function = two_that_may_pass if isinstance(flags.reward_function, list) else low_words
    return oracle.rlhf(flags, sampled(folder, answer_tokens), starts, function, world.blocks)


def make_the_sampler_err(monkeypatch):
    """In fp32 its log-probs are the trainer's, and so a weight for their gap would be 1."""
    draw = Sampling.draw

    def erring(*arguments):
        token, logprob = draw(*arguments)
        return token, (1 + SAMPLER_ERROR) * logprob + SAMPLER_ERROR

    monkeypatch.setattr(Sampling, "draw", erring)
    monkeypatch.setattr("dschat.utils.engine.building.check_decoding", lambda *_, **__: "cache")


@pytest.mark.parametrize("case", CASES)
def test_a_run_makes_the_oracles_updates_and_every_flag_counts(tmp_path, world, monkeypatch, case):
    command = CASES[case][0]
    given, changed = flags_in(world, *CASES[case])
    watched = watch_engines(monkeypatch)
    if "sampler_weight_cap" in changed:
        make_the_sampler_err(monkeypatch)
    tiny.run(command, **{"micro_batch_tokens": 30} | given | changed, dtype="fp32", output_dir=tmp_path)
    roles = dict(zip(["actor", "critic"] if command == "rlhf" else ["model"], watched, strict=False))
    starts, found = ({role: pair[part] for role, pair in roles.items()} for part in range(2))

    def by_oracle(changes):
        return oracles_updates(world, command, given | changes, tmp_path, starts, changed.get("max_answer_seq_len"))

    wanted = by_oracle(changed)
    assert_agree(found, wanted, starts)
    main = next(iter(wanted.values()))
    assert tiny.metrics(tmp_path, "grad_norm")[-len(main) :] == pytest.approx([u["grad_norm"] for u in main], rel=2e-3)
    if "unscored" in case:
        assert {row["score"] is None for row in tiny.read_jsonl(tmp_path / "rollouts.jsonl")} == {True, False}
    if "cliprange_high" in changed:
        first, second, *_ = tiny.metrics(tmp_path, "clip_fraction")
        assert first == 0 < second < 1
    if "flat" in case:
        assert any(0 < share < 1 for share in tiny.metrics(tmp_path, "flat_groups"))

    # Had the run ignored any one of its flags, the comparison above would have failed.
    for name, value in CASES[case][1].items():
        if value != DEFAULTS[command].get(name, value) and first_case_with(command, name) == case:
            with pytest.raises((AssertionError, KeyError, TypeError)):
                assert_agree(found, by_oracle(changed | {name: DEFAULTS[command][name]}), starts)
                pytest.fail(f"--{name} makes no difference in this case")


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "gae"])
def test_carry_over_draws_the_oracles_answers_and_makes_its_updates(tmp_path, world, monkeypatch, estimator):
    algorithm = {
        "advantage_estimator": estimator,
        "max_answer_seq_len": 12,
        "max_steps": 4,
        "actor_learning_rate": 4e-3,
    }
    given, changed = flags_in(world, "rlhf", GROUPS | algorithm | {"round_tokens": 5})
    in_order = {"round_tokens": 0, "max_answer_seq_len": 1, "max_steps": 7}
    tiny.run("rlhf", **given | changed | in_order, dtype="fp32", output_dir=tmp_path / "order")
    prompts = [prompt for pairs in sampled(tmp_path / "order", 1).values() for prompt, _ in pairs[::4]]

    watched = watch_engines(monkeypatch)
    tiny.run("rlhf", **given | changed, dtype="fp32", output_dir=tmp_path)
    roles = dict(zip(["actor", "critic"], watched, strict=False))
    starts, found = ({role: pair[part] for role, pair in roles.items()} for part in range(2))
    flags = SimpleNamespace(**DEFAULTS["rlhf"] | given | changed)
    wanted, trained = oracle.rlhf_with_carry_over(flags, prompts, starts, low_words)
    assert list(sampled(tmp_path, 12).values()) == trained
    assert_agree(found, wanted, starts)
    first, *later = tiny.metrics(tmp_path, "carried_share")
    assert first == 0 and min(later) > 0.5 and max(tiny.metrics(tmp_path, "logprob_gap")) > 0.05


YOUNG = {"max_steps": 3, "lr_scheduler_type": "constant", "learning_rate": 1e-5, "lora_learning_rate": 2e-4}
YOUNG_ADAPTERS = {"lora_dim": 8, "lora_alpha": 8, "only_optimize_lora": True}


@pytest.fixture(scope="module")
def bf16_world(tmp_path_factory):
    """Most of its weights have steps of 2e-4 or 5e-4, and those of its norms 8e-3."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05, "dtype": torch.bfloat16}
    return make_world(tmp_path_factory.mktemp("bf16"), **shape)


@pytest.mark.parametrize(
    ("command", "changes"),
    [("dpo", YOUNG_ADAPTERS), ("dpo", YOUNG_ADAPTERS | {"zero_stage": 3}), ("sft", {}), ("sft", {"zero_stage": 2})],
    ids=["adapters", "sharded adapters", "whole", "whole, in partitions"],
)
def test_a_model_saved_in_bf16_gains_what_the_oracle_gains_from_updates_far_below_one_step(
    tmp_path, bf16_world, command, changes
):
    given, changed = flags_in(bf16_world, command, ROWS | YOUNG | changes)
    tiny.run(command, **given | changed, dtype="bf16", output_dir=tmp_path)
    adapters = tiny.weights(tmp_path / "adapter") if changes.get("lora_dim") else {}
    # The first factors have hardly moved.
    drawn = {name.removeprefix("base_model.").replace(".weight", ".default.weight"): a for name, a in adapters.items()}
    history = oracles_updates(bf16_world, command, given | changed, tmp_path, {"model": drawn}, None)["model"]
    start, exact = oracle.Policy(bf16_world.policy), oracle.Policy(bf16_world.policy)
    oracle.Trainer(exact, SimpleNamespace(**DEFAULTS[command] | changed), 1, drawn)
    exact.load_state_dict(history[-1]["weights"], strict=False)
    texts = [prompt + answer + [oracle.EOS] for prompt, *answers in bf16_world.rows for answer in answers]
    in_answer = oracle.mask_from([len(prompt) for prompt, *answers in bf16_world.rows for _ in answers], texts)

    def gain(model):
        chosen, rejected = ((model(texts) - start(texts)) * in_answer).sum(1).view(-1, 2).sum(0).tolist()
        return chosen - rejected if command == "dpo" else chosen

    assert gain(exact) > 0 and gain(oracle.Policy(tmp_path)) == pytest.approx(gain(exact), rel=0.05)


ONE_UPDATE = {"max_steps": 1, "max_grad_norm": 0}
SHARING = ONE_UPDATE | {"max_prompt_seq_len": 12}
ALGORITHMS = {
    **{command: (command, ROWS | ONE_UPDATE) for command in ("sft", "reward", "dpo")},
    "ppo": ("rlhf", PPO | SHARING | {"samples_per_prompt": 2, "per_device_generation_batch_size": 3}),
    **{name: ("rlhf", GROUPS | SHARING | {"advantage_estimator": name}) for name in ("rloo", "grpo")},
}


@pytest.fixture(scope="module")
def sharing_world(tmp_path_factory):
    """By family. All rows start with the same 8 tokens, which is more than StarCoder2's window."""

    @cache
    def of(family):
        shape = {"word_embed_proj_dim": 32} if family == "opt" else {}
        return make_world(tmp_path_factory.mktemp(family), family, range(9, 17), **shape)

    return of


def assert_trees_give_the_oracles_gradients(folder, world, monkeypatch, algorithm, dtype, tolerance):
    command, initialize, found = ALGORITHMS[algorithm][0], deepspeed.initialize, []
    given, changed = flags_in(world, *ALGORITHMS[algorithm])

    def watching(*, model, **options):
        found.append(sums := defaultdict(float))
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda part, name=name: sums.update({name: sums[name] + part.float()}))
        return initialize(model=model, **options)

    monkeypatch.setattr(deepspeed, "initialize", watching)
    lean = {"micro_batch_tokens": 50, "recompute_layers": 1, "offload_inputs": True, "tile_tokens": 16}
    tiny.run(command, **given | changed | lean, dtype=dtype, output_dir=folder)
    (metrics,) = tiny.metrics(folder)
    assert metrics["tokens_computed"] < 0.7 * metrics["tokens"]
    wanted = oracles_updates(world, command, given | changed, folder, defaultdict(dict), 6)
    for ours, (update,) in zip(found, wanted.values(), strict=True):
        errors = [(ours[name].cpu() - gradient).norm() for name, gradient in update["gradients"].items()]
        assert torch.stack(errors).norm() < tolerance * update["grad_norm"]


# Each family meets one algorithm here, and another on the card.
@pytest.mark.parametrize(("family", "algorithm"), list(zip(tiny.REGISTERED, reversed(ALGORITHMS), strict=True)))
def test_trees_give_the_oracles_gradients(tmp_path, sharing_world, monkeypatch, family, algorithm):
    assert_trees_give_the_oracles_gradients(tmp_path, sharing_world(family), monkeypatch, algorithm, "fp32", 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "algorithm"), list(zip(tiny.REGISTERED, ALGORITHMS, strict=True)))
def test_trees_give_the_oracles_gradients_by_flash_attention(tmp_path, sharing_world, monkeypatch, family, algorithm):
    monkeypatch.setattr(oracle.Rlhf, "check_draws", lambda *_: None)  # 16 bits draw a few tokens differently
    assert_trees_give_the_oracles_gradients(tmp_path, sharing_world(family), monkeypatch, algorithm, "bf16", 0.15)
    assert not [warning for warning in log.warnings if "check" in warning]


def first_case_with(command, name):
    """That sets the flag to something other than its default."""
    default = DEFAULTS[command].get(name)
    matches = (case for case, (own, flags) in CASES.items() if own == command and flags.get(name, default) != default)
    return next(matches, None)


@pytest.mark.parametrize("command", DEFAULTS)
def test_every_flag_that_enters_the_maths_is_in_a_case(command):
    names = {flag.name for flag in fields(RECIPES[command][0]) if flag.metadata and not flag.metadata["no_effect"]}
    names -= WITH_A_TEST_OF_THEIR_OWN
    assert [name for name in names - set(NOT_IN_THE_MATHS.split()) if not first_case_with(command, name)] == [
        "dropout"
    ] * (command == "dpo")  # whose default, 0, is the only rate with no noise


def test_the_oracle_shares_no_code_with_the_product():
    assert "import dschat" not in (text := (tiny.ROOT / "tests/oracle.py").read_text()) and "from dschat" not in text
    scores, kls = torch.tensor([[1.0, 2, 6], [3, 0, 0]])
    assert oracle.group_advantages("rloo", scores, kls, 0.5).tolist() == [-4.5, -0.75, 5.25]
