"""Judges for tests: a server on this machine that speaks OpenAI's API, and a tiny local model."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import parrots
import torch
from transformers import LlamaConfig, LlamaForCausalLM

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def answers_in(body):
    """As the manual describes the request."""
    return [json.loads(line) for line in body["messages"][-1]["content"].partition("\nThe answers:\n")[2].split("\n")]


def verdicts(body, score):
    """A reply that gives each answer `score(text, place)`."""
    return "\n".join(
        json.dumps({"id": entry["id"], "reason": f"<i>reason {place}</i>", "score": score(entry["answer"], place)})
        for place, entry in enumerate(answers_in(body))
    )


class MockJudge(ThreadingHTTPServer):
    """`respond(number, body, key)` gives a reply's text, or a status with a message, or seconds to hang."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.bodies = []
        self.lock = threading.Lock()
        self.flags = {"judge_model": "mock", "judge_url": f"http://127.0.0.1:{self.server_port}/v1"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.bodies.append(body)
            number = len(self.server.bodies)
        response = self.server.respond(number, body, self.headers["Authorization"].removeprefix("Bearer "))
        if isinstance(response, float):
            return time.sleep(response)
        if isinstance(response, str):
            usage = {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107}
            status, reply = 200, {"choices": [{"message": {"role": "assistant", "content": response}}], "usage": usage}
        else:
            status, reply = response[0], {"error": {"message": response[1]}}
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "5")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@torch.no_grad()
def local_judge(folder, positions=2048):
    """A random model that says a digit after a colon, and otherwise a word or a quote."""
    torch.manual_seed(0)
    tokenizer = parrots.tokenizer(TEMPLATE, ["<eos>"])
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=positions, initializer_range=0.3, bos_token_id=None, **shape
    )
    config.eos_token_id = tokenizer.eos_token_id
    model = LlamaForCausalLM(config)
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    embeddings[:, 0] = -8
    embeddings[tokenizer.encode(":"), 0] = 8
    head[:, 0] = 0
    head[tokenizer.encode("123456789"), 0] = 3
    head[tokenizer.encode('abc"'), 0] = -3
    model.save_pretrained(folder / "judge")
    tokenizer.save_pretrained(folder / "judge")
    return str(folder / "judge")
