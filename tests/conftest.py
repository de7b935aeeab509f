import inspect
import os
from contextlib import nullcontext

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import forked
import pytest
import remembered
import thinkers
import tiny
import torch
from pretend_card import card
from torch.utils.cpp_extension import get_default_build_root

from dschat.utils import log
from dschat.utils.runtime import output_folder

# Named before `own_folders` moves the user's caches, or each process would spend a minute compiling CPU Adam again.
os.environ.setdefault("TORCH_EXTENSIONS_DIR", f"{get_default_build_root()}/dschat-tests-{torch.__version__}")

# These files have the tests that take longest or that wait. They go first, so that the workers end together.
FIRST = ["ranks", "pretend_card", "failures", "resume", "project", "launchers", "kernel", "shards", "rlhf", "episodes"]
FIRST += ["sixteen_bits", "check_gpu", "api", "families"]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    tiny.set_old_objects_aside()
    log.start_afresh()
    torch.manual_seed(0)  # or a test's random numbers would depend on which tests its worker had run before
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("This test needs a CUDA card, or scripts/on_pretend_card.sh.", pytrace=False)
    if item.get_closest_marker("pretend") and not card.is_installed:
        pytest.fail("This test runs under scripts/on_pretend_card.sh.", pytrace=False)


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """For runs that name no --output_dir or cache."""
    monkeypatch.setattr(output_folder, "NEW_FOLDERS", tmp_path_factory.getbasetemp() / "output")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "caches"))


@pytest.fixture(autouse=True)
def remembered_start_up(request):
    """Not on a real card, nor for a test that may patch what the checks look at."""
    is_real_card = torch.cuda.is_available() and not card.is_installed
    patches = "monkeypatch" in inspect.signature(request.function).parameters
    with nullcontext() if is_real_card or patches else remembered.start_up():
        yield


@pytest.fixture
def start_script(tmp_path_factory):
    """Starts a `forked.Script`, which ends with the test at the latest. Keywords go into its environment."""
    scripts = []

    def start(*argv, cwd=tiny.ROOT, **environment):
        folder = tmp_path_factory.mktemp("script")
        scripts.append(forked.Script(folder, argv, cwd, tiny.fresh_environment(**environment)))
        return scripts[-1]

    yield start
    for script in scripts:
        script.kill()


@pytest.fixture
def start_ranks(start_script):
    """Starts a script on several ranks, with the variables that a launcher would set."""

    def start(count, *argv, **options):
        job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": tiny.free_port()}
        return [start_script(*argv, **job | options, RANK=str(n), LOCAL_RANK=str(n)) for n in range(count)]

    return start


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def favour_eos():
    """An edit that makes a GPT-NeoX stop early often enough to give answers of unequal length."""

    def edit(model):
        model.base_model.final_layer_norm.bias.fill_(0.3)
        model.get_output_embeddings().weight[0] += 0.45

    return edit


@pytest.fixture(scope="session")
def actor(store, favour_eos):
    return tiny.language_model(store / "actor", edit=favour_eos)


@pytest.fixture(scope="session")
def reward(store):
    return tiny.reward_model(store / "reward")


@pytest.fixture(scope="session")
def thinker(store):
    return thinkers.make(store / "thinker")


@pytest.fixture(scope="session")
def common(store):
    train = tiny.write_jsonl(store / "train.jsonl", tiny.pairs(48))
    held_out = tiny.write_jsonl(store / "held_out.jsonl", tiny.pairs(16, seed=1))
    return {"data_path": train, "eval_data_path": held_out, "data_output_path": store / "cache", "dtype": "fp32"}


@pytest.fixture(scope="session")
def rlhf(common, actor, reward):
    """Flags of a short step-3 run."""
    return common | {
        "actor_model_name_or_path": actor, "critic_model_name_or_path": reward, "data_split": "0,0,1",
        "max_prompt_seq_len": 16, "max_answer_seq_len": 8, "per_device_generation_batch_size": 8,
        "per_device_training_batch_size": 8, "actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3,
        "num_warmup_steps": 0, "lr_scheduler_type": "constant", "max_steps": 2,
    }  # fmt: skip


@pytest.fixture(scope="session")
def steady_rlhf(rlhf):
    """For runs that must draw alike though they round differently: Adam turns rounding into a share of its rate."""
    return rlhf | {"actor_learning_rate": 1e-5}


@pytest.fixture(scope="session")
def supervised(common, actor):
    """Flags of a short run of step 1, step 2 or DPO."""
    return common | {
        "model_name_or_path": actor, "data_split": "1,1,0", "max_seq_len": 32, "per_device_train_batch_size": 8,
        "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_steps": 2,
    }  # fmt: skip


@pytest.fixture
def function(tmp_path):
    """Writes a reward function with this body, and gives the flag's value."""

    def write(body, name="reward_file"):
        file = tmp_path / f"{name}.py"
        file.write_text(
            f"import os, time\ncalls = []\ndef reward(prompts, answers, **columns):\n    calls.append(1)\n    {body}\n"
        )
        return f"{file}:reward"

    return write
