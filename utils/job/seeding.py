"""Seeding the global generators, which dropout and users' functions draw from. Sampling has draws of its own."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_all(*numbers: int) -> None:
    seed = seed_from(*numbers)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """After the block, the generators go on as if it had not run."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        seed_all(*numbers)
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
