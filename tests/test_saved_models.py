"""What is saved behaves as it was trained, in plain transformers, and what is exported is fit to upload."""

import json
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import chats
import models
import pytest
import tiny
import torch
import yaml
from chats import prompt_ids, say
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from dschat.tools.speaker import Speaker
from dschat.utils.errors import UserError
from dschat.utils.model.files import saved_template
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.lora import lora_layers

AWKWARD = ['"', "'", "\\", "\\n", "\n", "\r", "{{ 1 }}", "{% raw %}", "%}", "{#", saved_template.CLOSING, "한😀", " "]


def test_plain_transformers_gets_the_system_prompt_arguments_and_prompt_template(tmp_path, common):
    flags = {"system_prompt": "be small", "chat_template_kwargs": '{"enable_thinking": false}', "lora_dim": 2}
    flags |= {"prompt_template": "Q: {prompt}\\n{{A}}", "model_name_or_path": chats.model(tmp_path / "start", "qwen")}
    tiny.run("sft", **common | flags, max_steps=1, output_dir=tmp_path / "out")
    source = chats.tokenizer("qwen")
    wanted = prompt_ids(source, say("Q: cat\n{A}", system="be small"), enable_thinking=False)
    assert source.encode(Speaker(ModelSource(str(tmp_path / "out"), "")).prompt([], "cat")) == wanted
    for folder in ("out", "out/adapter"):
        saved = AutoTokenizer.from_pretrained(tmp_path / folder)
        assert prompt_ids(saved, say("cat")) == wanted
        own = prompt_ids(saved, say("cat", system="me"), enable_thinking=True)
        assert own == prompt_ids(source, say("Q: cat\n{A}", system="me"))

    later = {
        "model_name_or_path": tmp_path / "out",
        "system_prompt": "",
        "prompt_template": "",
        "chat_template_kwargs": "{}",
    }
    tiny.run("dpo", **common | later, max_steps=1, output_dir=tmp_path / "later")
    assert AutoTokenizer.from_pretrained(tmp_path / "later").chat_template == source.chat_template


@pytest.mark.parametrize("seed", range(24))
def test_any_system_prompt_stays_text_and_the_template_comes_back(seed):
    draw, tokenizer = random.Random(seed), tiny.tokenizer()
    source = (
        draw.choice(["", "\n", "  "]) + draw.choice(list(chats.TEMPLATES.values())) + draw.choice(["", "\n", "\n\n"])
    )
    text = "".join(draw.choices(AWKWARD, k=6))
    record = {"has_chats": True, "system_prompt": text, "chat_template_kwargs": {"x": {"a": [text, None, {}]}}}
    saved = saved_template.with_additions(source, record, is_scored=False)
    assert saved_template.without_additions(saved) == source
    found = tokenizer.apply_chat_template(say("cat"), chat_template=saved, tokenize=False)
    assert found == tokenizer.apply_chat_template(say("cat", system=text), chat_template=source, tokenize=False)


@pytest.mark.parametrize("template", [None, "gemma"])
def test_a_reward_folder_scores_in_plain_transformers_as_here(tmp_path, common, capsys, template):
    flags = {"model_name_or_path": chats.model(tmp_path / "start", template), "system_prompt": template and "be small"}
    tiny.run("reward", **common | flags, max_steps=1, lora_dim=2, output_dir=tmp_path / "out")
    model, report = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out", output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    text = tokenizer.apply_chat_template(say("cat", "red"), tokenize=False) if template else "cat\nred"
    capsys.readouterr()
    tiny.run("score", model_name_or_path=tmp_path / "out", prompt="cat", answer="red")
    found = model(**tokenizer(text, return_tensors="pt")).logits.item()
    assert not any(report.values()) and found == pytest.approx(float(capsys.readouterr().out), abs=1e-5)


def test_side_files_and_unread_weights_stay_but_no_stale_copy_of_a_trained_one(tmp_path, supervised):
    start = Path(tiny.shaped_model(tmp_path / "start", "qwen3_next"))
    tiny.save_weights(start, tiny.weights(start) | {"mtp.fc.weight": torch.ones(3, 2)})
    for name in ("LICENSE", "tokenizer.model", "notes.txt"):
        (start / name).write_text(name)
    tiny.run("sft", **supervised | {"model_name_or_path": start}, lora_dim=2, output_dir=tmp_path / "out")
    assert tiny.weights(tmp_path / "out").keys() == tiny.weights(start).keys()
    assert [(tmp_path / "out" / name).exists() for name in ("LICENSE", "tokenizer.model", "notes.txt")] == [1, 1, 0]
    assert yaml.safe_load((tmp_path / "out/README.md").read_text().split("---")[1])["library_name"] == "transformers"

    gpt2 = tiny.language_model(tmp_path / "gpt2", "gpt2")  # as on the hub: with masks, and no name for the backbone
    stored = {name.removeprefix("transformer."): tensor for name, tensor in tiny.weights(gpt2).items()}
    tiny.save_weights(gpt2, stored | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    tiny.run("sft", **supervised | {"model_name_or_path": gpt2}, output_dir=tmp_path / "two")
    assert len(tiny.weights(tmp_path / "two")) == len(stored)


@pytest.mark.parametrize("what", ["", "checkpoints/step-2"])
def test_an_export_holds_no_prompt_and_no_local_path(tmp_path, rlhf, what):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "zebra secret"}])
    flags = rlhf | {"data_path": data, "lora_dim": 2, "save_rollouts": True}
    tiny.run("rlhf", **flags, output_dir=tmp_path / "run")
    tiny.run("export", tmp_path / "run" / what, output_dir=tmp_path / "public")
    files = [file for file in (tmp_path / "public").rglob("*") if file.is_file()]
    private = [b"zebra secret", str(tmp_path.parent).encode(), str(tiny.ROOT).encode()]
    assert not [file for file in files for text in private if text in file.read_bytes()]
    for role in ("actor", "actor/adapter", "critic"):
        tiny.assert_same_weights(tmp_path / "run" / role, tmp_path / "public" / role)
    AutoModelForCausalLM.from_pretrained(tmp_path / "public/actor")
    tiny.run("rlhf", **rlhf | {"actor_model_name_or_path": tmp_path / "public/actor"})


@pytest.mark.parametrize(("name", "version"), [("qwen3_moe", "0.18.1"), ("qwen3_moe", None), ("gpt_oss", "0.19.0")])
def test_experts_adapters_of_an_earlier_peft_load(tmp_path, supervised, name, version):
    """0.18 took each expert's matrix as [in, out], and 0.19.0 swapped the two for the transposed ones."""
    start = tiny.shaped_model(tmp_path / "start", name)
    flags = supervised | {"model_name_or_path": start, "lora_dim": 2, "lora_module_name": "experts", "max_steps": 1}
    tiny.run("sft", **flags, output_dir=tmp_path / "out")
    folder, wanted, tensors = tmp_path / "out/adapter", {}, {}
    for path, layer in lora_layers(models.load(folder, lora_dim=2).model).items():
        experts, rows, columns = layer.get_param().shape
        inner, outer = (columns, rows) if version == "0.19.0" else (rows, columns)
        down, up = torch.randn(experts * 2, inner), torch.randn(outer, experts * 2)
        tensors |= {f"base_model.model.{path}.lora_A.weight": down, f"base_model.model.{path}.lora_B.weight": up}
        product = "o r e, e r i -> " + ("e o i" if version == "0.19.0" else "e i o")
        wanted[path] = 16 * torch.einsum(product, up.view(outer, 2, experts), down.view(experts, 2, inner))
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = tiny.fixture_json(folder / "adapter_config.json") | {"peft_version": version}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    tiny.run("sft", **flags | {"model_name_or_path": folder, "learning_rate": 0}, output_dir=tmp_path / "again")
    for own in (folder, tmp_path / "again/adapter"):
        layers = lora_layers(models.load(own, lora_dim=2).model)
        torch.testing.assert_close({path: layer.get_delta_weight("default") for path, layer in layers.items()}, wanted)


@pytest.fixture
def hub(tmp_path, actor, monkeypatch):
    """A server of our own, with one model in two revisions. `failing` are the files for which it is down."""
    revisions = {"a" * 40: Path(actor), "b" * 40: Path(tiny.language_model(tmp_path / "pinned", num_hidden_layers=1))}
    names, failing = {"main": "a" * 40, "v1": "b" * 40}, set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = names.get(revision, revision)
            file = revisions.get(commit, tmp_path) / name
            body = file.read_bytes() if name and file.is_file() else b""
            self.send_response(500 if name in failing else 200 if body else 404)
            headers = {"X-Repo-Commit": commit, "ETag": f'"{commit[:1]}{hash(name)}"', "Content-Length": len(body)}
            for key, value in (
                headers | ({} if body or name in failing else {"X-Error-Code": "EntryNotFound"})
            ).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "hub")}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        yield failing
        server.shutdown()


def test_a_hub_that_is_down_is_not_taken_to_lack_a_file(hub):
    assert ModelSource("our/model", "--model").read_json("no-such-file.json") == {}
    hub.add("generation_config.json")
    with pytest.raises(UserError, match="HTTP 500 for generation_config.json"):
        assert ModelSource("our/model", "--model").generation_settings


def test_an_adapter_gets_the_revision_of_its_base_that_it_names(tmp_path, hub, supervised):
    tiny.run("sft", **supervised | {"model_name_or_path": tmp_path / "pinned"}, lora_dim=2, output_dir=tmp_path / "a")
    folder = shutil.copytree(tmp_path / "a/adapter", tmp_path / "adapter")
    settings = tiny.fixture_json(folder / "adapter_config.json") | {"base_model_name_or_path": "our/model"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"revision": "v1"}))
    flags = supervised | {"model_name_or_path": folder, "learning_rate": 0}
    tiny.run("sft", **flags, lora_dim=2, output_dir=tmp_path / "b")
    tiny.assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert tiny.fixture_json(tmp_path / "b/adapter/adapter_config.json")["revision"] == "v1"
    assert "base_model: our/model" in (tmp_path / "b/README.md").read_text()


def test_a_hub_that_does_not_answer_is_asked_once(hub, monkeypatch):
    source, asked = ModelSource("our/model", "--model"), []

    def download(*_, local_files_only, **__):
        asked.append(not local_files_only)
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr("dschat.utils.model.files.source.hf_hub_download", download)
    assert source.side_files == [] and sum(asked) == 1 < len(asked)
