"""Agents: the tokens that they train, their independence of timing, and agents that misbehave."""

import asyncio
import json
import threading
import urllib.error
from types import SimpleNamespace

import agent_world
import oracle
import pytest
import tiny
import torch
from test_oracle import DEFAULTS, assert_agree, watch_engines
from thinkers import WEATHER
from transformers import AutoTokenizer

import dschat
from dschat.api import Sampler
from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.rollout.decode_loop import DecodeLoop


@pytest.fixture
def flags(store):
    return agent_world.make(store / "agents")


def named(flags, name):
    return flags | {"agent": flags["agent"].replace(":tree", f":{name}")}


def helpers():
    """The functions of the agents' file, for an agent that a test defines."""
    names = {}
    exec(agent_world.AGENTS, names)
    return SimpleNamespace(**names)


def oracles_updates(flags, rows, drawn):
    """GRPO on what the agent itself has seen: each call's reply, after its messages in the chat template."""
    folder = flags.actor_model_name_or_path
    model, reference, tokenizer = oracle.Policy(folder), oracle.Policy(folder), AutoTokenizer.from_pretrained(folder)
    trainer = oracle.Trainer(model, flags, flags.max_steps, drawn, "actor_")

    def logprobs(policy, row):
        parts = []
        for messages, reply, ending in json.loads(row["details"]["tree/log"]):
            prompt = tokenizer.encode(
                tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            )
            text = prompt + tokenizer.encode(reply) + [oracle.EOS] * (ending == "stop")
            parts.append(policy([text])[0, len(prompt) - 1 :])
        return torch.cat(parts)

    for step in range(1, flags.max_steps + 1):
        episodes = [row for row in rows if row["step"] == step]
        new = [logprobs(model, row) for row in episodes]
        kls = torch.stack([(own - logprobs(reference, row)).sum() for own, row in zip(new, episodes, strict=True)])
        kls, scores = kls.detach().view(-1, 4), torch.tensor([row["score"] for row in episodes]).view(-1, 4)
        advantages = (scores - scores.mean(1, True)) / (scores.std(1, keepdim=True) + 1e-6)
        advantages = (advantages - flags.kl_ctl * (kls - kls.mean(1, True))).flatten()
        terms = [-advantage * own for advantage, own in zip(advantages, new, strict=True)]
        is_per_answer = flags.policy_loss == "gspo"
        trainer.step(torch.stack([own.mean() for own in terms]).mean() if is_per_answer else torch.cat(terms).mean())
    return trainer.history


@pytest.mark.parametrize("changed", [{"kl_ctl": 0.3}, {"kl_ctl": 0, "policy_loss": "gspo", "rollout_batch_size": 3}])
def test_episodes_that_extend_branch_and_call_in_parallel_give_the_oracles_update(
    tmp_path, flags, monkeypatch, changed
):
    watched = watch_engines(monkeypatch)
    tiny.run("grpo", **flags | changed, output_dir=tmp_path)
    ((start, found),) = watched
    rows = tiny.read_jsonl(tmp_path / "rollouts.jsonl")
    settings = DEFAULTS["rlhf"] | {"num_warmup_steps": 0, "lr_scheduler_type": "constant"} | flags | changed
    wanted = oracles_updates(SimpleNamespace(**settings), rows, start)
    assert_agree({"actor": found}, {"actor": wanted}, {"actor": start})
    assert max(tiny.metrics(tmp_path, "logprob_gap")) < 1e-4 and tiny.metrics(tmp_path, "turns") == [7, 7]
    assert sorted(call["extends"] or 0 for call in rows[0]["calls"]) == [0, 0, 0, 0, 1, 2, 2]

    # The run's sampling has won over the agent's temperature of 0, and the same call made twice has other draws.
    twins = [[call["messages"] for call in row["calls"] if call["messages"][0]["content"] == "0"] for row in rows]
    assert sum(first != second for first, second in twins) > len(rows) / 2
    tiny.run("report", tmp_path)
    assert "Call 2, which goes on from call 1" in (tmp_path / "report.html").read_text()


def test_neither_the_order_of_arrival_nor_resuming_changes_what_ppo_learns(tmp_path, flags, monkeypatch):
    flags |= {"advantage_estimator": "gae", "kl_ctl": 0.1, "ppo_epochs": 2, "max_steps": 4, "actor_learning_rate": 1e-4}
    tiny.run("grpo", **flags, output_dir=tmp_path / "whole")
    monkeypatch.setenv("AGENT_JITTER", "0.05")
    for steps in (1, 4):
        changed = {"max_steps": steps, "tool_workers": 0, "episode_threads": 3}
        tiny.run("grpo", **flags | changed, resume=True, output_dir=tmp_path / "resumed")
    assert agent_world.episodes(tmp_path / "whole") == agent_world.episodes(tmp_path / "resumed")
    tiny.assert_same_training(tmp_path / "whole/actor", tmp_path / "resumed/actor", flags["actor_model_name_or_path"])


def test_an_agent_learns_in_bf16_from_a_reward_function_on_the_answer_that_it_returns(tmp_path, flags):
    def twos(answers):
        return [answer.split().count("2") for answer in answers]

    flags = named(flags, "once") | {"dtype": "bf16", "max_steps": 10, "samples_per_prompt": 8, "reward_function": twos}
    rows = dschat.train("grpo", **flags, eval_steps=10, eval_prompts=8).metrics
    assert rows[0]["reward"] + 1 < rows[-1]["reward"] and "eval_pass_at_1" in rows[-1]
    assert not any("once" in warning for warning in log.warnings)


@pytest.mark.parametrize("name, workers", [("misbehave", 2), ("misbehave", 0), ("misbehave_async", 2)])
def test_an_agent_that_raises_hangs_or_kills_its_worker_costs_only_its_episode(tmp_path, flags, name, workers):
    faults = {
        "pass": None,
        "1 / 0": "raised ZeroDivisionError: division by zero (" + flags["agent"].replace(":tree", ", line"),
        "while 1: time.sleep(0.1)": "did nothing for --agent_timeout 2 s",
        "os._exit(3)": "ended its worker with status 3" if workers else "called exit(3)",
        "[once(base_url, api_key, '1 ' * 30) for _ in range(9)]": "passed --max_episode_tokens 180",
        "0": None,
    }
    if name == "misbehave" and workers:
        faults["9**9**9"] = "did nothing"
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "1", "fault": fault} for fault in faults])
    flags = named(flags, name) | {"eval_data_path": data, "agent_timeout": 2, "tool_workers": workers}
    tiny.run("eval", **flags, output_dir=tmp_path)
    for row, problem in zip(tiny.read_jsonl(tmp_path / "answers.jsonl"), faults.values(), strict=True):
        assert row["score"] == (None if problem else 1) and len(row["calls"]) >= 1
        assert (problem or "") in row["details"].get(f"{name}/agent_error", "")


@pytest.mark.parametrize(
    "name, message",
    [
        ("no_connection", "must take base_url and api_key"),
        ("no_column", "takes 'missing', but a row has only: prompt, secret"),
        ("silent", "got no answer from the actor in any episode. It returned, though"),
        ("shares_a_client", "made no call with that episode's key"),
        ("once", "returns no reward"),
        ("other_api", "has only POST /v1/chat/completions"),
        ("too_long", "raised HTTPError.*maximum context length is 45 tokens.*--max_prompt_seq_len"),
        ("odd_result", "must return a number"),
    ],
)
def test_a_mistake_in_the_agent_stops_the_first_rollout(flags, name, message):
    with pytest.raises(UserError, match=message):
        tiny.run("grpo", **named(flags, name), tool_workers=0)


def test_a_reply_that_the_agent_has_cut_is_no_fault_of_the_run_and_no_example_to_imitate(tmp_path, flags):
    tiny.run("sample", **named(flags, "cut_then_whole") | {"eval_data_path": None}, eval_prompts=8, output_dir=tmp_path)
    answers, rows = (tiny.read_jsonl(tmp_path / name) for name in ("answers.jsonl", "rows.jsonl"))
    endings = [answer["details"]["cut_then_whole/endings"] for answer in answers]
    assert [answer["ending"] for answer in answers] == [last for _, last in endings] and ["length", "stop"] in endings
    assert [row["finish_reason"] == "length" for row in rows] == ["length" in both for both in endings]


def test_a_key_is_good_for_one_episode_and_is_kept_nowhere(tmp_path, flags):
    keys, statuses, own = [], [], helpers()

    def agent(base_url, api_key):
        for key in keys[-1:]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                own.once(base_url, key, "1")
            statuses.append(refusal.value.code)
        keys.append(api_key)
        return len(own.once(base_url, api_key, "1"))

    dschat.train("grpo", **flags | {"agent": agent, "max_steps": 1}, episode_threads=1, output_dir=tmp_path)
    assert statuses == [401] * 7 and len(set(keys)) == 8
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and keys[0].encode() in file.read_bytes()]


def test_256_episodes_run_at_once_keep_the_slots_full_and_leave_nothing_behind(flags, monkeypatch):
    own, all_there, seen, decode = helpers(), threading.Barrier(256), [], DecodeLoop.decode

    def agent(base_url, api_key):
        all_there.wait(60)
        chat = [own.user("1")]
        for _ in range(3):
            chat += [own.post(base_url, api_key, messages=chat)["message"], own.user("2")]
        return len(str(chat))

    def watched(loop, *arguments):
        scheduler = loop.scheduler
        seen.append((loop, len(scheduler.held), len(scheduler.waiting)))
        decode(loop, *arguments)

    monkeypatch.setattr(DecodeLoop, "decode", watched)
    flags |= {"agent": agent, "eval_samples": 4, "rollout_batch_size": 64}
    (found,) = dschat.train("eval", **flags).metrics
    assert found["eval_turns"] == 3 and found["eval_unscored_share"] == 0
    (loop,) = {loop for loop, _, _ in seen}  # no request has made the others start again
    assert all(held >= 64 for _, held, waiting in seen if waiting) and max(held for _, held, _ in seen) >= 64
    assert len(loop.scheduler.kept) < 256 and loop.scheduler.pools[0].size <= loop.scheduler.pools[0].capacity


def test_a_frameworks_tool_loop_trains_the_very_tokens_and_sft_reads_its_episodes(tmp_path, thinker, monkeypatch):
    """The template drops earlier thinking, and the framework sends none back, yet the episode is one sequence."""
    import agents
    import openai

    agents.set_tracing_disabled(True)
    requests, add = [], Sampler.add

    def watched(sampler, request, **options):
        requests.append(request)
        return add(sampler, request, **options)

    @agents.function_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        return "rain"

    async def agent(base_url, api_key, prompt):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        model = agents.OpenAIChatCompletionsModel("any", client)
        result = await agents.Runner.run(agents.Agent("forecaster", model=model, tools=[weather]), prompt)
        await asyncio.sleep(0)
        return result.final_output == "It rains."

    monkeypatch.setattr(Sampler, "add", watched)
    flags = {"model_name_or_path": thinker, "data_path": [{"prompt": "Weather?"}], "greedy": True}
    dschat.train("sample", **flags, agent=agent, output_dir=tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(thinker)
    assert tokenizer.decode(requests[1].prompt) == "".join(WEATHER[:3])
    (row,) = tiny.read_jsonl(tmp_path / "rows.jsonl")
    assert row["score"] == 1 and [turn["role"] for turn in row["chosen"]] == ["assistant", "tool", "assistant"]
    result = dschat.train("sft", model_name_or_path=thinker, data_path=tmp_path / "rows.jsonl", max_steps=1)
    assert result.metrics[0]["tokens"] > 20
