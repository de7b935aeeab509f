"""`dschat serve`: a saved model behind OpenAI's chat API, for trying it in an application."""

import os
import secrets
import signal
import socket
import threading
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import Literal

from dschat.utils import log
from dschat.utils.configs import ComputeConfig
from dschat.utils.data.prompter import Prompter
from dschat.utils.engine.building import Builder
from dschat.utils.engine.predictor import Predictor
from dschat.utils.errors import DoesNotFit, port_error
from dschat.utils.flags.parser import Topic, flag, flag_of
from dschat.utils.flags.rl import RLConfig
from dschat.utils.flags.shared import FormatFlags
from dschat.utils.job import ranks
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import vocabulary_size
from dschat.utils.model.spec import ModelSpec, require_four_bit
from dschat.utils.packages import require
from dschat.utils.plan.describing import verdict
from dschat.utils.plan.machine import detect
from dschat.utils.plan.planner import make_plan
from dschat.utils.plan.workload import RolloutLoad, Workload
from dschat.utils.rollout.sampler import Sampler
from dschat.utils.rollout.sampling import Opening, Sampling
from dschat.utils.serving.chat_model import ChatModel
from dschat.utils.serving.dispatcher import Dispatcher
from dschat.utils.serving.visitor import Visitor

KEY_VARIABLE = "DSCHAT_API_KEY"
USUAL_TOKENS = 8192
IDLE_S = 0.2


@dataclass(frozen=True, kw_only=True)
class ServeConfig(FormatFlags):
    """Answers OpenAI's chat API on 127.0.0.1, with the key in DSCHAT_API_KEY, or else with one that it prints."""

    command = "serve"

    _models = Topic.MODELS
    model_name_or_path: str = flag(MISSING, "Model folder, adapter folder or hub id.", old_name="path")
    tokenizer_name_or_path: str | None = flag_of(RLConfig, "tokenizer_name_or_path", None)
    trust_remote_code: bool = flag_of(RLConfig, "trust_remote_code", False)
    port: int = flag(8000, "The port to listen on; 0 for any that is free.", at_least=0, at_most=65535)
    max_seq_len: int | None = flag(
        None, f"Most tokens in a chat with its reply. Default: the model's positions, up to {USUAL_TOKENS}.", at_least=2
    )

    _format = Topic.FORMAT
    response_template: str | None = flag_of(RLConfig, "response_template", None)

    _memory = Topic.MEMORY
    rollout_batch_size: int = flag(64, "The most requests that decode together. Others wait.", at_least=1)
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag_of(RLConfig, "dtype", "auto")
    load_in_4bit: bool = flag(False, "Hold the layers in 4 bits (needs bitsandbytes).")
    gpu_memory_gib: float | None = flag_of(RLConfig, "gpu_memory_gib", None)


def _refuse_a_busy_port(port: int) -> None:
    """Before the time goes into loading the model."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise port_error(port, error) from None


def _load(config: ServeConfig, spec: ModelSpec, prompter: Prompter, opening: Opening) -> Sampler:
    compute = ComputeConfig(dtype=config.dtype, gpu_memory_gib=config.gpu_memory_gib)
    slots = config.rollout_batch_size
    load = RolloutLoad(1, opening.most_tokens - 1, rows=slots, rows_per_update=slots, most_slots=slots)
    workload = Workload({spec.role: spec}, outputs={}, items=1, sequence_tokens=opening.most_tokens, rollouts=load)
    plan = make_plan(compute, workload, detect(compute))
    if not plan.fits:
        *shortfalls, _ = verdict(plan).splitlines()
        raise DoesNotFit("\n".join([*shortfalls, "Try a lower --max_seq_len, or --load_in_4bit."]))
    model = Builder(compute, plan.chunks, sequence_tokens=opening.most_tokens).frozen(spec, opening.sampling)
    return Predictor(model, plan.chunks, prompter.format.tokenizer).sampler


def prepare(config: ServeConfig) -> tuple[ChatModel, Sampler, Opening]:
    """Plans the memory, and loads the model."""
    source = ModelSource(config.model_name_or_path, "--model_name_or_path", config.trust_remote_code)
    prompter = Prompter.of_saved(source, config, config.tokenizer_name_or_path)
    advice = "Shorten them, or start the server with a higher --max_seq_len."
    model = ChatModel(prompter, source.config.model_type, config.response_template, advice)
    if config.load_in_4bit:
        require_four_bit(source, stage=0, prefix="")
    vocabulary = vocabulary_size(model.tokenizer)
    spec = ModelSpec("model", source, "language", vocabulary, four_bit=config.load_in_4bit, only_real_tokens=True)
    most_tokens = config.max_seq_len or min(USUAL_TOKENS, position_limit(source.config) or USUAL_TOKENS)
    spec.check_length(most_tokens, "--max_seq_len")
    # The top-p is for the start-up check. Each request has its own.
    opening = Opening(Sampling(1, prompter.format.all_stop_ids, top_p=0.5), most_tokens, is_mixed=True)
    ranks.select_device()
    return model, _load(config, spec, prompter, opening), opening


def main(argv: Sequence[str]) -> None:
    config = ServeConfig.parse(argv)
    require(["aiohttp>=3.9"], "dschat serve")
    from dschat.utils.serving.server import ChatServer

    _refuse_a_busy_port(config.port)
    model, sampler, opening = prepare(config)
    given_key = os.environ.get(KEY_VARIABLE, "").strip()
    key = given_key or f"dschat-{secrets.token_hex(16)}"
    should_stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: should_stop.set())

    dispatcher = Dispatcher(sampler)
    with sampler.kept_open(opening), ChatServer(model, config.model_name_or_path, dispatcher, config.port) as server:
        server.admit(key, Visitor(model, opening, dispatcher))
        log.say(
            f"Serving chats of up to {opening.most_tokens:,} tokens, until Ctrl-C. For your client:\n"
            f"export OPENAI_BASE_URL={server.base_url} OPENAI_API_KEY={f'${KEY_VARIABLE}' if given_key else key}"
        )
        while not should_stop.is_set():
            dispatcher.step(IDLE_S)
