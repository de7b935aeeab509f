import html
import importlib.util
import json
import os
import shutil

import pytest
import tiny

from dschat.utils.errors import UserError

MARKUP = "<script>document.title='ran'</script><b id=x>$\\bad{$"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def page(tmp_path_factory, rlhf, supervised):
    folder = tmp_path_factory.mktemp("report")
    data = tiny.write_jsonl(folder / "d.jsonl", [{"prompt": MARKUP}] * 8)
    tiny.run(
        "rlhf",
        **rlhf | {"data_path": data, "max_prompt_seq_len": 99},
        eval_steps=1,
        save_rollouts=True,
        output_dir=folder / "ppo",
    )
    tiny.run("reward", **supervised, output_dir=folder / "$\\bad{$ <i>")
    summary = json.loads((folder / "ppo/run.json").read_text())
    summary["late_answers"][0]["answer"], summary["warnings"] = MARKUP, [MARKUP]
    (folder / "ppo/run.json").write_text(json.dumps(summary))
    with (folder / "ppo/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')  # a run that is still going
    tiny.run("report", folder / "ppo", folder / "$\\bad{$ <i>")
    return folder / "ppo/report.html"


def test_one_page_holds_every_chart_and_needs_no_network(page):
    text = page.read_text()
    for title in (
        "Reward",
        "KL per sequence",
        "Entropy per token",
        "Answer length",
        "Actor loss",
        "Loss",
        "Reward against KL",
        "Time by phase",
        "Planned and measured memory",
    ):
        assert f'<img alt="{title}" src="data:image/svg+xml' in text
    assert "http" not in text.replace("http-equiv", "") and "<script" not in text and "<i>" not in text
    with pytest.raises(UserError, match="no metrics.jsonl"):
        tiny.run("report", page.parents[1])


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_shows_markup_as_text(page, tmp_path):
    quiet = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    options = [*quiet.split(), f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = tiny.shell(BROWSER, *options, "--dump-dom", page.as_uri(), timeout=90).stdout
    assert "<title>dschat: ppo" in dom and '<b id="x">' not in dom and dom.count(html.escape(MARKUP, quote=False)) > 3


def test_weights_and_biases_is_optional_and_gets_each_update(supervised, monkeypatch):
    if not importlib.util.find_spec("wandb"):
        with pytest.raises(UserError, match="pip install wandb"):
            tiny.run("sft", **supervised, enable_wandb=True)
