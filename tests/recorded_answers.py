"""The model and the requests whose answers are in fixtures/recorded-answers.json."""

import random
from pathlib import Path

import torch

from dschat.utils.model.files.loading import load_mapped, place
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.packed import Paths
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.rollout.sampling import Request, Sampling

CPU = torch.device("cpu")
SAMPLING = Sampling(24, tuple(range(20)), seed=5, top_p=0.95)


def requests():
    """Four answers to each of six prompts, which start alike."""
    draw = random.Random(0)
    system = draw.choices(range(20, 300), k=9)
    prompts = [(system + draw.choices(range(20, 300), k=30))[:length] for length in (1, 8, 9, 17, 33, 36)]
    return [Request(prompt, SAMPLING, index, n) for index, prompt in enumerate(prompts) for n in range(4)]


def actor():
    folder = ModelSource(str(Path(__file__).with_name("fixtures") / "resume-v1/actor"), "--actor")
    model = load_mapped(ModelSpec("actor", folder, "language", tuning=Tuning("actor_")), torch.float32, CPU)
    place(model, torch.float32, CPU)
    model.paths = Paths("each", True, "cache")
    return model
