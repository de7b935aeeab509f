"""Agents for a tiny model whose every word is one token. They speak the API through Python's own HTTP client."""

import json
from functools import cache

import tiny
import tool_world
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

AGENTS = '''
import asyncio, json, os, random, time, urllib.error, urllib.request
from concurrent.futures import ThreadPoolExecutor

def post(base_url, api_key, **body):
    request = urllib.request.Request(
        f"{base_url}/chat/completions", json.dumps(body).encode(), {"Authorization": f"Bearer {api_key}"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]

def user(text):
    return {"role": "user", "content": text}

def tree(base_url, api_key, prompt, secret):
    """It extends a chat, branches from it twice at once, asks one thing twice at once, and starts afresh."""
    log = []

    def ask(messages):
        time.sleep(random.SystemRandom().random() * float(os.environ.get("AGENT_JITTER", 0)))
        choice = post(base_url, api_key, messages=messages, temperature=0, seed=1, top_p=0.1)
        log.append([messages, choice["message"]["content"], choice["finish_reason"]])
        return [*messages, choice["message"]]

    chat = ask([*ask([user(f"{prompt} {secret}")]), user("1")])
    with ThreadPoolExecutor(4) as pool:
        chats = list(pool.map(ask, [[*chat, user("2")], [*chat, user("3")], [user("0")], [user("0")]]))
    ask([user("4217 " + chats[0][-1]["content"])])
    return {"score": sum(reply.split().count("2") for _, reply, _ in log), "log": json.dumps(sorted(log, key=str))}

def tree_that_may_fail(base_url, api_key, prompt, secret, seed):
    result = tree(base_url, api_key, prompt, secret)
    assert seed % 4
    return result

def once(base_url, api_key, prompt):
    return post(base_url, api_key, messages=[user(prompt)])["message"]["content"]

def misbehave(base_url, api_key, prompt, fault):
    once(base_url, api_key, prompt)
    exec(fault, globals() | locals())
    return 1

async def misbehave_async(base_url, api_key, prompt, fault):
    await asyncio.to_thread(once, base_url, api_key, prompt)
    exec(fault, globals() | locals())
    return 1

shared = []

def shares_a_client(base_url, api_key):
    shared.append((base_url, api_key))
    try:
        return len(once(*shared[0], "1"))
    except OSError:
        return 0

def cut_then_whole(base_url, api_key):
    first = post(base_url, api_key, messages=[user("1")], max_tokens=1)
    last = post(base_url, api_key, messages=[user("1"), first["message"], user("2")])
    return {"score": 1, "endings": [first["finish_reason"], last["finish_reason"]]}

def other_api(base_url, api_key): post(f"{base_url}/responses", api_key)
def no_connection(prompt): ...
def no_column(base_url, api_key, missing): ...
def silent(base_url, api_key): return 1
def too_long(base_url, api_key): once(base_url, api_key, "1 " * 200)
def odd_result(base_url, api_key): return [once(base_url, api_key, "1")]
'''


@cache
def _made(folder):
    folder.mkdir()
    flags, _ = tool_world.make(folder, [], edit=tool_world.favour(0))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_file(f"{folder}/model/tokenizer.json"),
        eos_token="<eos>",
        chat_template=tool_world.TEMPLATE,
    )
    tokenizer.add_tokens([AddedToken("<unk>", special=False)])  # so that a reply's text shows it
    tokenizer.save_pretrained(folder / "model")
    (folder / "agents.py").write_text(AGENTS)
    lengths = {"max_prompt_seq_len": 40, "max_answer_seq_len": 5, "per_device_generation_batch_size": 2}
    return flags | lengths | {"agent": f"{folder}/agents.py:tree", "reward_workers": None}


def make(folder):
    """Flags for `dschat grpo`."""
    return dict(_made(folder))


def episodes(folder):
    """Each one's update, score and calls, in no order of time."""
    rows = tiny.read_jsonl(folder / "rollouts.jsonl")
    return [(row["step"], row["score"], sorted(json.dumps(call["messages"]) for call in row["calls"])) for row in rows]
