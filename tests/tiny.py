"""Tiny real models and data, and a way to run a command in this process."""

import copy
import gc
import importlib
import json
import os
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from dschat.cli import COMMANDS

gc.set_threshold(100_000)  # tiny runs would spend a tenth of their time collecting

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
CPU = torch.device("cpu")
REGISTERED = {
    "gpt_neox": {"intermediate_size": 64, "rotary_pct": 0.5, "rotary_emb_base": 5000},
    "gpt_bigcode": {"multi_query": True},
    "starcoder2": {"intermediate_size": 64, "num_key_value_heads": 2, "sliding_window": 6, "rope_theta": 500.0},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16, "do_layer_norm_before": False, "init_std": 0.2},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 2, "rope_theta": 700.0},
    "gpt2": {},
}
UNREGISTERED = {
    "olmo2": {"intermediate_size": 64, "num_key_value_heads": 2},
    "bloom": {},
    "gemma2": {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 2.0},
}
WORDS = ["the", "cat", "is", "red", "and", "small", "tell", "me", "about", "lamp", "no", "idea"]


def set_old_objects_aside():
    """Runs collect garbage many times, and need not walk what earlier tests have imported and kept."""
    gc.collect()  # this destroys the last run's engines,
    gc.collect()  # and this frees them
    gc.freeze()


def fixture_json(name):
    return json.loads((FIXTURES / name).read_bytes())


SHAPES = fixture_json("tiny-families.json")  # a name is its `model_type`, up to any +
PLAIN_SHAPES = ("gemma2", "granitemoehybrid", "lfm2", "bloom", "falcon", "gpt_neo")


def tokenizer(name="tiny-neox"):
    return AutoTokenizer.from_pretrained(FIXTURES / "checkpoints" / "base-tokenizers" / name)


def config(family, **changes):
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 304}
    size |= {"max_position_embeddings": 256, "initializer_range": 0.2}
    size |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    return AutoConfig.for_model(family, **size | (REGISTERED | UNREGISTERED).get(family, {}) | changes)


def language_model(folder, family="gpt_neox", vocabulary="tiny-neox", dtype=torch.float32, edit=None, **changes):
    torch.manual_seed(1)
    model, own = AutoModelForCausalLM.from_config(config(family, **changes)), tokenizer(vocabulary)
    if edit:
        with torch.no_grad():
            edit(model)
    model.to(dtype).save_pretrained(folder)
    own.save_pretrained(folder)
    return str(folder)


def shaped_config(name, **changes):
    """One of SHAPES, with its ids moved up to make room for our tokenizer's."""
    settings = copy.deepcopy(SHAPES[name])
    text = settings.get("text_config", settings)
    text.update({key: text["vocab_size"] + 232 for key in text if key.startswith("vocab_size")} | changes)
    settings.update({key: id + 232 for key, id in settings.items() if "_token_i" in key and id})
    return AutoConfig.for_model(name.partition("+")[0], **settings)


def published_class(name):
    return AutoModelForImageTextToText if "text_config" in SHAPES[name] else AutoModelForCausalLM


@torch.no_grad()
def shaped_model(folder, name, **changes):
    """Its norms and biases are off their defaults, which would hide a wrong use of them."""
    torch.manual_seed(1)
    model = published_class(name).from_config(shaped_config(name, **changes))
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1 or not parameter.any())
    for layer in model.modules():
        if hasattr(layer, "A_log"):  # or a state would forget nearly all at each token
            layer.A_log -= 4
        if getattr(layer, "scaling", None) == 1 and hasattr(layer, "q_norm"):
            layer.q_norm.weight *= layer.head_dim**-0.5  # Gemma 4 leaves the scaling to its norms
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def reward_model(folder, family="gpt_neox", vocabulary="tiny-neox", scale=0.3, **changes):
    """In DeepSpeed-Chat's layout, with a whole tokenizer."""
    torch.manual_seed(2)
    backbone = AutoModel.from_config(config(family, **changes))
    backbone.config.save_pretrained(folder)
    tokenizer(vocabulary).save_pretrained(folder)
    width = getattr(backbone.config, "word_embed_proj_dim", backbone.config.hidden_size)
    weights = {f"rwtransformer.{name}": tensor for name, tensor in backbone.state_dict().items()}
    torch.save(weights | {"v_head.weight": scale * torch.randn(1, width)}, Path(folder, "pytorch_model.bin"))
    return str(folder)


def write_jsonl(file, rows):
    Path(file).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(file)


def read_jsonl(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def pairs(count, seed=0):
    """Of mixed lengths. The chosen answer is the one that ends in red."""
    draw = random.Random(seed)

    def text(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    return [{"prompt": text(6), "chosen": f" {text(3)} red", "rejected": f" {text(4)} lamp"} for _ in range(count)]


def argv(**flags):
    parts = []
    for name, value in flags.items():
        if name == "only_optimize_lora" and value is False:
            parts.append(f"--no_{name}")
        elif value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            parts += [f"--{name}", *map(str, values)]
    return parts


def run(command, *arguments, **flags):
    return importlib.import_module(f"dschat.{COMMANDS[command][0]}").main([*map(str, arguments), *argv(**flags)])


def scores(capsys, folder, texts, **flags):
    capsys.readouterr()
    run("score", *(f"--text={text}" for text in texts), model_name_or_path=folder, **flags)
    return [float(line) for line in capsys.readouterr().out.splitlines()]


def metrics(folder, name=None):
    rows = read_jsonl(Path(folder, "metrics.jsonl"))
    return [row[name] for row in rows] if name else rows


def weights(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"no weights in {folder}"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def save_weights(folder, tensors):
    save_file({name: own.clone() for name, own in tensors.items()}, Path(folder, "model.safetensors"), {"format": "pt"})


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=0)


def assert_same_training(first, second, start, tolerance=0.02, without=()):
    """Adam blows up rounding where a gradient is near 0, so compare the whole change, not each element."""
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    first = {name: weight for name, weight in first.items() if not name.endswith(without)}
    start = start if isinstance(start, dict) else weights(start)
    moved = sum((first[name] - start[name]).square().sum() for name in first) ** 0.5
    apart = sum((first[name] - second[name]).square().sum() for name in first) ** 0.5
    assert moved > 0 and apart < tolerance * moved, (apart, moved)


def fresh_environment(**extra):
    """Without what an earlier run in this process has set."""
    launcher = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return {name: value for name, value in os.environ.items() if name not in launcher} | path | extra


def shell(*command, cwd=ROOT, timeout=1200, stdin=None, **environment):
    options = {"cwd": cwd, "env": fresh_environment(**environment), "input": stdin, "timeout": timeout}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def on_terminal(*command, cwd=ROOT):
    """The exit status, and what a terminal would have shown."""
    screen, terminal = os.openpty()
    options = {"cwd": cwd, "env": fresh_environment(), "stdout": terminal, "stderr": terminal}
    process, shown = subprocess.Popen(list(map(str, command)), **options), b""
    os.close(terminal)
    with open(screen, "rb", buffering=0) as stream, suppress(OSError):  # raised once the last writer has gone
        while piece := stream.read(4096):
            shown += piece
    return process.wait(), shown.decode()


def free_port():
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
