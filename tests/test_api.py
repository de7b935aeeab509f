"""`dschat.train`, the primitives, and the manual's page about them."""

import os
import re
import signal
import sys
import time
from statistics import fmean

import chats
import datasets
import models
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import dschat
from dschat.api import Datum, Loss, Request, Sampling, TrainerConfig, load_trainer
from dschat.utils.job import stopping

PAGE = re.findall(r"(?s)```python\n(.*?)```", (tiny.ROOT / "docs/python.md").read_text())
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
(REINFORCE,) = [block for block in PAGE if "load_trainer(" in block]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return chats.model(tmp_path_factory.mktemp("chat") / "model", "qwen", initializer_range=0.1)


@pytest.fixture
def trainer(actor):
    return load_trainer(
        actor, TrainerConfig(lora_dim=4, learning_rate=1e-2, micro_batch_tokens=20, with_reference=True)
    )


def reinforce_on(model):
    """The page's loop. Random weights need a higher rate, and more than adapters."""
    return REINFORCE.replace(REAL_MODEL, model).replace("lora_dim=8, learning_rate=1e-3", "learning_rate=2e-2")


def rewards_in(log):
    return [float(reward) for reward in re.findall(r"Update \d+: reward ([\d.]+)", log)]


def likelihood(batch):
    return Loss(-batch.logprobs)


def whole(text):
    return Datum([text], [range(1, len(text))])


def test_a_notebooks_kernel_runs_the_page(tmp_path, chat_model):
    import nbclient
    import nbformat

    cells = [
        f"import sys; sys.path.insert(0, {str(tiny.ROOT)!r})",
        *(cell.replace(REAL_MODEL, chat_model) for cell in PAGE),
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path), env=tiny.fresh_environment())
    shown = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    assert (
        re.search(r"Update 4/4  loss", shown) and "learning_rate must be at least 0" in shown and "Epoch: " not in shown
    )
    assert len(rewards_in(shown)) == 12 and "StepResult(outcome='applied'" in shown
    for folder in ("sft", "grpo/actor", "reinforce"):
        assert AutoModelForCausalLM.from_pretrained(tmp_path / "out" / folder)


def test_the_pages_reinforce_learns_and_alike_on_two_sharded_ranks(
    tmp_path, chat_model, capsys, monkeypatch, start_ranks
):
    assert len(REINFORCE.splitlines()) <= 40
    monkeypatch.chdir(tmp_path)
    exec(reinforce_on(chat_model), {})
    alone = rewards_in(capsys.readouterr().out)
    assert fmean(alone[:2]) < 0.1 and fmean(alone[-2:]) > 0.5

    sharded = reinforce_on(chat_model).replace("TrainerConfig(", "TrainerConfig(zero_stage=3, ").replace("out/", "two/")
    (tmp_path / "loop.py").write_text(sharded)
    for rank in start_ranks(2, "loop.py", cwd=tmp_path, PYTHONPATH=str(tiny.ROOT)):
        assert rank.wait() == 0, rank.stderr[-3000:]
        assert rewards_in(rank.stdout) == alone
    tiny.assert_same_training(tmp_path / "out/reinforce", tmp_path / "two/reinforce", chat_model)


def test_the_pages_reinforce_equals_grpo_without_its_scaling(tmp_path, chat_model, monkeypatch):
    """Both get one prompt over and over, so that the order of the rows cannot matter."""
    monkeypatch.chdir(tmp_path)
    loop = REINFORCE.replace(REAL_MODEL, chat_model).replace("range(12)", "range(3)").replace("{number}", "1")
    exec(loop.replace("max_tokens=8,", "max_tokens=8, seed=1234,"), {})

    def digits(answers):
        return [sum(character.isdigit() for character in text) / max(1, len(text)) for text in answers]

    result = dschat.train(
        "grpo",
        model_name_or_path=chat_model,
        data_path=[{"prompt": "What comes after 1?"}] * 4,
        reward_function=digits,
        advantage_scale="none",
        lora_dim=8,
        learning_rate=1e-3,
        max_answer_seq_len=8,
        per_device_generation_batch_size=4,
        max_steps=3,
    )
    tiny.assert_same_training("out/reinforce", result.model_dir, chat_model, tolerance=1e-3)


def test_rows_a_dataset_and_a_file_train_alike_and_as_the_command_does(tmp_path, actor):
    rows = tiny.pairs(20)
    flags = {
        "model_name_or_path": actor,
        "lora_dim": 2,
        "learning_rate": 1e-2,
        "adam_betas": [0.8, 0.9],
        "max_steps": 2,
    }
    tiny.run("dpo", **flags, data_path=tiny.write_jsonl(tmp_path / "rows.jsonl", rows), output_dir=tmp_path / "command")
    for data in (rows, datasets.Dataset.from_list(rows).with_format("numpy"), tmp_path / "rows.jsonl"):
        result = dschat.train("dpo", **flags, data_path=data, seed=None, print_loss=False)
        tiny.assert_same_weights(result.model_dir, tmp_path / "command")
        assert [row["loss"] for row in result.metrics] == tiny.metrics(tmp_path / "command", "loss")
    assert "MASTER_PORT" not in os.environ  # or a command that the notebook starts next could not listen on it


def test_callables_keep_their_names_and_see_the_callers_variables(actor):
    seen = []
    rewards = [lambda answers: seen.extend(answers) or [1] * len(answers), lambda n: n]
    rows = [{"prompt": "the cat", "n": 5}] * 2
    flags = {
        "model_name_or_path": actor,
        "max_answer_seq_len": 3,
        "stop_strings": ["--", "x"],
        "reward_function": rewards,
    }
    result = dschat.train("grpo", **flags, data_path=rows, reward_weights=[1, -2])
    (metrics,) = result.metrics
    assert (len(seen), metrics["reward/lambda"], metrics["reward/lambda_2"], metrics["reward"]) == (16, 1, 5, -9)
    evaluated = dschat.train("eval", **flags | {"model_name_or_path": result.model_dir}, eval_data_path=rows)
    assert evaluated.metrics[0]["eval_reward"] == 6
    with pytest.raises(dschat.UserError, match="lambda was a Python object"):
        tiny.run("grpo", config=f"{result.output_dir}/run.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"num_generations": 2, "max_steps": 0},
            "(?s)num_generations.*--samples_per_prompt.*max_steps must be at least",
        ),
        ({"data_path": []}, "data_path is empty"),
        ({"data_path": [{"prompt": "a"}, "b"]}, "data_path, row 2 is a str"),
        ({"data_path": [{"prompt": object()}]}, "row 1 cannot be read: it holds a object"),
        ({"data_path": {"prompt": ["a"]}}, "not a dict. Dataset.from_dict"),
        ({"data_path": datasets.DatasetDict(train=datasets.Dataset.from_list([{"a": 1}]))}, "has the splits train"),
        ({"model_name_or_path": torch.nn.Linear(1, 1)}, "model_name_or_path, not a Linear"),
        ({"reward_workers": 2}, "A callable runs in a thread"),
        ({"reward_function": lambda answers: sys.exit(3)}, r"called exit\(3\)"),
    ],
)
def test_a_mistake_raises_and_names_its_cause(actor, flags, message):
    right = {"model_name_or_path": actor, "data_path": tiny.pairs(2), "reward_function": len, "max_answer_seq_len": 2}
    with pytest.raises(dschat.UserError, match=message):
        dschat.train("grpo", **right | flags)


@pytest.mark.parametrize(
    ("fault", "flags", "error", "message"),
    [
        (lambda: None, {"max_runtime": 1e-3}, dschat.Stopped, "after update 1 of 3"),
        (lambda: signal.raise_signal(signal.SIGINT), {}, KeyboardInterrupt, "after update 2 of 3"),
        (lambda: signal.raise_signal(signal.SIGINT) or time.sleep(9), {}, KeyboardInterrupt, "during update 2 of 3"),
        (lambda: time.sleep(9), {"stall_timeout": 3}, dschat.RunError, "No progress for 3 s"),
    ],
    ids=["out of time", "interrupted", "interrupted in a long update", "stalled"],
)
def test_a_run_that_stops_raises_and_can_resume(tmp_path, actor, monkeypatch, fault, flags, error, message):
    monkeypatch.setattr(stopping, "GRACE_S", 1 if "during" in message else 60)
    calls = []

    def length(answers):
        calls.append(1)
        if len(calls) == 2:
            fault()
        return [len(answer) for answer in answers]

    run = {"model_name_or_path": actor, "data_path": tiny.pairs(2), "reward_function": length, "max_answer_seq_len": 2}
    run |= {"max_steps": 3, "per_device_generation_batch_size": 1, "output_dir": tmp_path, "resume": True}
    with pytest.raises(error, match=message):
        dschat.train("grpo", **run | flags)
    assert list(tmp_path.glob("checkpoints/step-*"))
    assert [row["step"] for row in dschat.train("grpo", **run | {"stall_timeout": 99}).metrics] == [1, 2, 3]


def test_accumulated_calls_with_their_own_denominators_give_plain_transformers_gradient(actor, monkeypatch):
    trainer = load_trainer(actor, TrainerConfig(micro_batch_tokens=12, max_grad_norm=0))
    texts, plain = models.texts((4, 9, 12, 7)), AutoModelForCausalLM.from_pretrained(actor)
    trainer.model.module.vocabulary = plain.config.vocab_size
    logprobs = [models.plain_logprobs(plain, text) for text in texts]
    first = trainer.forward_backward(
        [whole(text) for text in texts[:3]], likelihood, idle=[whole(texts[3])], accumulate=True
    )
    weighted = Datum(texts[2:], [range(1, 12), range(1, 7)], {"weight": [2.0, range(6)]})
    trainer.forward_backward([weighted], lambda batch: Loss(batch.array("weight") * batch.logprobs, per="answer"))
    by_token = -torch.cat(logprobs[:3]).sum() / 28
    (by_token + (2 * logprobs[2].sum() + (torch.arange(6) * logprobs[3]).sum()) / 2).backward()
    assert (first["loss"], first["tokens"]) == (pytest.approx(by_token.item(), rel=1e-5), 32)
    for name, parameter in trainer.model.module.model.named_parameters():
        torch.testing.assert_close(parameter.grad, plain.get_parameter(name).grad, atol=1e-4, rtol=1e-4)
    before = trainer.forward([weighted])[0].logprobs[0]
    assert (
        trainer.optim_step(rate=0).learning_rate == 0 and (trainer.forward([weighted])[0].logprobs[0] == before).all()
    )


def test_a_pass_in_mid_rollout_sees_unfused_weights_and_the_answer_goes_on(trainer):
    data, sampling = [whole(text) for text in models.texts((5, 8))], Sampling(9, (), temperature=0.6)
    start = trainer.forward(data)[0].logprobs[0]
    trainer.forward_backward(data, likelihood)
    trainer.optim_step()
    trained = trainer.forward(data)[0].logprobs[0]
    [[unbroken]] = trainer.sampler.sample([[5, 6]], sampling)

    episode = trainer.sampler.add(Request([5, 6], sampling, index=0))
    assert trainer.sampler.step() == [] and (trainer.reference.forward(data)[0].logprobs[0] == start).all()
    late = trainer.sampler.add(Request([7], Sampling(2, (), greedy=True), index=1))
    assert trainer.sampler.step() == [] and (trainer.forward(data)[0].logprobs[0] == trained).all()
    trainer.sampler.finish()
    (answer,) = episode.turns
    assert (answer.tokens, answer.version, answer.finish_reason) == (unbroken.tokens, 1, "length")
    assert len(late.turns[0].tokens) == 2 and abs(trained - start).max() > 0.01
    (prediction,) = trainer.forward([Datum.of_answer([5, 6], answer)])  # at the answer's own temperature
    assert prediction.logprobs[0] == pytest.approx(answer.logprobs, abs=1e-4)


def test_misuse_that_would_train_the_wrong_thing_is_refused(trainer, actor, tmp_path):
    data = [whole([5, 6, 7])]
    mistakes = {
        "before any sum or mean": lambda: trainer.forward_backward(data, lambda batch: Loss(batch.logprobs.mean())),
        r"gives Loss\(terms\)": lambda: trainer.forward_backward(data, lambda batch: -batch.logprobs),
        "No loss trains the actor": lambda: trainer.forward_backward(data, lambda batch: Loss(batch.logprobs.detach())),
        "with_entropy=True": lambda: trainer.forward_backward(data, lambda batch: Loss(batch.entropy)),
        "no array 'a'": lambda: trainer.forward_backward(data, lambda batch: Loss(batch.array("a"))),
        "must follow a forward_backward": trainer.optim_step,
        "Position 0": lambda: trainer.forward([Datum([[5, 6]], [[0, 1]])]),
        "outside its sequence": lambda: Datum([[5, 6]], [[2]]),
        "lists of lists": lambda: Datum([5, 6], [0, 1]),
        "one for each of 1 positions": lambda: Datum([[5, 6]], [[1]], {"a": [[1, 2]]}),
        "same temperature": lambda: trainer.forward([*data, Datum([[5, 6]], [[1]], temperature=2)]),
        "list of one token id or more": lambda: trainer.sampler.sample(["text"], Sampling(2, ())),
        "not 5": lambda: trainer.sampler.sample([5, 6], Sampling(2, ())),
        "not {'input_ids'": lambda: trainer.sampler.sample([trainer.tokenizer("text")], Sampling(2, ())),
        "256 positions": lambda: trainer.sampler.sample([[5]], Sampling(256, ())),
        "greedy=True": lambda: Sampling(2, (), temperature=0),
        "already holds a model": lambda: trainer.save(actor),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(dschat.UserError, match=message):
            mistake()
    trainer.forward_backward(data, likelihood)
    with pytest.raises(dschat.UserError, match="Give the first accumulate=True"):
        trainer.forward_backward(data, likelihood)
    assert trainer.optim_step().outcome == "applied"
    trainer.save(tmp_path), trainer.save(tmp_path)


def test_gradients_of_an_interrupted_pass_never_join_an_update(trainer):
    data, batches = [whole(text) for text in models.texts((15, 15))], []

    def interrupted(batch):
        batches.append(batch)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return likelihood(batch)

    with pytest.raises(KeyboardInterrupt):
        trainer.forward_backward(data, interrupted)
    with pytest.raises(dschat.RunError, match="failed half-way"):
        trainer.forward_backward(data, likelihood)
