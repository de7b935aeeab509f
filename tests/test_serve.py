"""`dschat serve`, with the real openai client and a real agent framework, and with bad requests."""

import asyncio
import http.client
import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import chats
import pytest
import tiny
import torch
from thinkers import CALL
from transformers import AutoModelForCausalLM, AutoTokenizer

from dschat.tools.serve import ServeConfig, prepare
from dschat.utils.errors import UserError
from dschat.utils.rollout.sampling import Sampling, draw_each
from dschat.utils.rollout.slots import Slots
from dschat.utils.serving.dispatcher import Dispatcher
from dschat.utils.serving.visitor import Visitor

# A machine with a card may lack these two, and still collects this file.
openai = pytest.importorskip("openai")
ChatServer = pytest.importorskip("dschat.utils.serving.server").ChatServer

KEY = "right"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]


def user(text):
    return [{"role": "user", "content": text}]


@contextmanager
def serving(folder, **flags):
    """As the command does it, with the sampler in a thread."""
    model, sampler, opening = prepare(ServeConfig.parse(tiny.argv(model_name_or_path=folder, **flags)))
    dispatcher, done = Dispatcher(sampler), threading.Event()

    def decode():
        with sampler.kept_open(opening):
            while not done.is_set():
                dispatcher.step(0.01)

    with ChatServer(model, "tiny", dispatcher) as server, ThreadPoolExecutor(1) as pool:
        server.admit(KEY, Visitor(model, opening, dispatcher))
        decoding = pool.submit(decode)
        client = openai.OpenAI(base_url=server.base_url, api_key=KEY, max_retries=0, timeout=30)

        def ask(messages, **options):
            return client.chat.completions.create(model="any", messages=messages, **{"temperature": 0} | options)

        try:
            yield SimpleNamespace(client=client, ask=ask, sampler=sampler, port=client.base_url.port)
        finally:
            done.set()
            decoding.result()


@pytest.fixture(scope="module")
def served(thinker):
    with serving(thinker, max_seq_len=200) as running:
        yield running


def with_template(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = chats.PLAIN
    tokenizer.save_pretrained(folder)
    return folder


def generated(folder, messages, tokens):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    unused = list(range(len(tokenizer), model.config.vocab_size))
    said = model.generate(ids, do_sample=False, max_new_tokens=tokens, suppress_tokens=unused, eos_token_id=0)
    return tokenizer.decode(said[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("shape", ["llama", "starcoder2", "bloom", "qwen3_5_text"])
def test_greedy_replies_are_generates_among_other_requests_and_in_later_turns(tmp_path, shape):
    """On full attention, a sliding window, the plain path and a recurrent model, with fewer slots than requests."""
    make = tiny.shaped_model if shape.startswith("qwen") else tiny.language_model
    folder = with_template(make(tmp_path, shape, **{} if shape == "bloom" else {"max_position_embeddings": 256}))

    def chat(number):
        messages = user("the cat is red " * 9 + "lamp " * number)
        for _ in range(2):
            options = {"temperature": 1.5, "top_p": 0.9, "seed": number} if number % 2 else {}
            reply = server.ask(messages, max_tokens=6 + number, **options).choices[0].message.content
            messages = [*messages, {"role": "assistant", "content": reply}, *user("tell me")]
        return messages

    with serving(folder, rollout_batch_size=3, max_seq_len=250) as server, ThreadPoolExecutor(6) as pool:
        played = list(pool.map(chat, range(6)))
        assert played[1] == chat(1)  # A seed gives the same draws alone.
    for number, messages in enumerate(played[:5]):
        is_greedy = [messages[end]["content"] == generated(folder, messages[:end], 6 + number) for end in (1, 3)]
        assert is_greedy == [number % 2 == 0] * 2


def test_each_row_of_a_mixed_batch_draws_as_it_would_alone():
    logits, uniforms = 3 * torch.randn(60, 50), torch.rand(60, 1)
    samplings = [Sampling(1, (), temperature=0.3), Sampling(1, (), top_p=0.6), Sampling(1, (), greedy=True)] * 20
    tokens, logprobs = draw_each(logits, uniforms, 45, torch.tensor([own.row_settings for own in samplings]))
    for row, sampling in enumerate(samplings):
        token, logprob = sampling.draw(logits[row, None].clone(), uniforms[row, None], 45)
        assert tokens[row] == token and logprobs[row].item() == pytest.approx(logprob.item(), abs=1e-5)


def test_a_call_that_extends_another_prefills_only_what_is_new_and_others_share_its_pages(served):
    def prefilled(messages):
        before = served.sampler.counts.prefilled
        completion = served.ask(messages, max_tokens=1)
        return completion, served.sampler.counts.prefilled - before

    first, count = prefilled(user("q" * 100))
    assert count == first.usage.prompt_tokens - 1
    second, count = prefilled([*user("q" * 100), first.choices[0].message, *user("Hi")])
    assert count <= second.usage.prompt_tokens - first.usage.prompt_tokens
    third, count = prefilled(user("q" * 100 + "z"))
    assert count == third.usage.prompt_tokens - 1 - 96


@pytest.mark.parametrize(
    "question, options, content, thinking, calls, ending",
    [
        ("Hi", {}, "안녕 there. STOP now \n", "wave", [], "stop"),
        ("Hi", {"stop": ["never", "TOP n"]}, "안녕 there. S", "wave", [], "stop"),
        ("Weather?", {"tools": TOOLS}, None, "look", [("weather", '{"city": "Seoul"}')], "tool_calls"),
        ("Oops", {"tools": TOOLS}, 'Wait.\n<tool_call>{"name": oops}</tool_call>', None, [], "stop"),
        ("Raw", {}, CALL, None, [], "stop"),
        ("Raw", {"max_completion_tokens": 1}, "<tool_call>", None, [], "length"),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(served, question, options, content, thinking, calls, ending):
    whole = served.ask(user(question), **options)
    reply = whole.choices[0].message
    assert (reply.content, getattr(reply, "reasoning_content", None)) == (content, thinking)
    assert [(call.function.name, call.function.arguments) for call in reply.tool_calls or []] == calls
    assert whole.choices[0].finish_reason == ending

    *chunks, last = served.ask(user(question), **options, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == (content or "")
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == (thinking or "")
    assert [
        (call.function.name, call.function.arguments) for delta in deltas for call in delta.tool_calls or []
    ] == calls
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (ending, whole.usage)


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_framework_runs_its_tool_loop_unchanged(served, streams):
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        cities.append(city)
        return "rain"

    async def run():
        model = agents.OpenAIChatCompletionsModel(
            "any", openai.AsyncOpenAI(base_url=served.client.base_url, api_key=KEY)
        )
        agent = agents.Agent(
            "forecaster", model=model, tools=[weather], model_settings=agents.ModelSettings(temperature=0)
        )
        if not streams:
            return await agents.Runner.run(agent, "Weather?")
        result = agents.Runner.run_streamed(agent, "Weather?")
        assert [event async for event in result.stream_events()]
        return result

    assert asyncio.run(run()).final_output == "It rains." and cities == ["Seoul"]


def post(port, body, key=KEY, path="/v1/chat/completions"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    data = body if isinstance(body, bytes) else json.dumps({"messages": user("Hi")} | body).encode()
    connection.request("POST", path, data, {"Authorization": f"Bearer {key}"})
    return connection


BAD_REQUESTS = {
    "wrong key": ({}, {"key": "wrong"}, 401),
    "no such path": ({}, {"path": "/v1/responses"}, 404),
    "huge": ({"messages": user("x" * 9 * 2**20)}, {}, 413),
    "too long": ({"messages": user("q" * 300)}, {}, 400),
    "far too long": ({"messages": user("q" * 2**22)}, {}, 400),
    "no JSON": (b"{", {}, 400),
    "deep": (b"[" * 10**5, {}, 400),
    "a list": (b"[]", {}, 400),
    "half a character": ({"messages": user("\ud800")}, {}, 400),
    "no messages": ({"messages": []}, {}, 400),
    "empty": ({"messages": user("")}, {}, 400),
    "odd role": ({"messages": [{"role": ["user"], "content": "a"}]}, {}, 400),
    "image": ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, {}, 400),
    "odd call": ({"messages": [{"role": "assistant", "tool_calls": [{"function": 3}]}]}, {}, 400),
    "odd tool": ({"tools": [{"function": {}}]}, {}, 400),
    "template": ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, {}, 400),
    **{
        str(body): (body, {}, 400)
        for body in ({"n": 2}, {"max_tokens": 0}, {"temperature": float("nan")}, {"stop": [1]})
    },
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_gets_the_apis_error_and_harms_no_other(served, name):
    body, options, status = BAD_REQUESTS[name]
    stream = served.ask(user("Raw"), stream=True)
    response = post(served.port, body, **options).getresponse()
    error = json.load(response)["error"]
    assert response.status == status and error.keys() == {"message", "type", "param", "code"}
    assert (error["code"] == "context_length_exceeded") == ("too long" in name)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == CALL


@pytest.mark.parametrize("streams", [False, True])
def test_a_dropped_connection_frees_its_slot(tmp_path, streams):
    folder = with_template(tiny.language_model(tmp_path, "llama", max_position_embeddings=8192, edit=never_stop))
    with serving(folder, rollout_batch_size=1) as server:
        connection = post(server.port, {"stream": streams, "temperature": 0})
        while server.sampler.counts.tokens < 5:
            time.sleep(0.01)
        connection.close()
        assert server.ask(user("Hi"), max_tokens=3).usage.completion_tokens == 3
        assert server.sampler.counts.tokens < 4000 and not server.sampler.is_busy


def test_a_card_that_runs_out_of_memory_loses_no_request(served, monkeypatch):
    step, steps = Slots.step, iter(range(999))

    def failing(*arguments):
        if next(steps) == 3:
            raise torch.OutOfMemoryError
        step(*arguments)

    monkeypatch.setattr(Slots, "step", failing)
    stream = served.ask(user("Hi"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "안녕 there. STOP now \n"
    assert served.sampler.chunks.rollout_rows == 32


def never_stop(model):
    model.get_output_embeddings().weight[0] = 0


def test_an_adapter_of_a_plain_model_is_served_in_its_trained_format(tmp_path, supervised):
    flags = {"max_steps": 25, "learning_rate": 2e-2, "lora_dim": 8, "prompt_template": "Q: {prompt} A:"}
    tiny.run("sft", **supervised | flags, output_dir=tmp_path)
    ids = torch.tensor([tiny.tokenizer().encode("Q: the cat A:")])
    wanted = AutoModelForCausalLM.from_pretrained(tmp_path).generate(ids, do_sample=False, max_new_tokens=8)
    with serving(tmp_path / "adapter") as server:
        reply = server.ask(user("the cat"), max_tokens=8).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="only a chat can show tools"):
            server.ask(user("the cat"), tools=TOOLS)
    assert "Q: the cat A:" + reply == tiny.tokenizer().decode(wanted[0], skip_special_tokens=True)


def test_the_command_prints_its_key_listens_on_the_loopback_and_ends_on_a_signal(thinker, start_script):
    import psutil

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="Pass another --port"):
        tiny.run("serve", model_name_or_path=thinker, port=taken.getsockname()[1])
    script = start_script("dschat.py", "serve", "--path", thinker, "--port", 0, "--dtype", "bf16")
    deadline = time.monotonic() + 120
    while not (found := re.search(r"OPENAI_BASE_URL=(\S+) OPENAI_API_KEY=(\S+)\n", script.stdout)):
        assert time.monotonic() < deadline, script.stderr
        time.sleep(0.1)
    client = openai.OpenAI(base_url=found[1], api_key=found[2])
    assert [model.id for model in client.models.list()] == [thinker]
    assert (
        client.chat.completions.create(model="", messages=user("Raw"), temperature=0).choices[0].message.content == CALL
    )
    listening = [link for link in psutil.Process(script._process.pid).net_connections() if link.status == "LISTEN"]
    assert [link.laddr.ip for link in listening] == ["127.0.0.1"]
    script.send_signal(signal.SIGINT)
    assert script.wait() == 0
