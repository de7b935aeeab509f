"""The delta rule by the kernels of flash-linear-attention, an optional extra: one call for each level of a tree."""

from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.packing import on_device


def is_installed() -> bool:
    return find_spec("fla") is not None


class Levels(NamedTuple):
    """The tokens as runs that pass no branch. Each level's runs go on from those of the level before."""

    tokens: Tensor  # level by level, and run by run
    places: Tensor  # each token's index in `tokens`
    bounds: list[tuple[Tensor, Tensor]]  # of each level's runs, on the device and on the host
    parents: list[Tensor]  # each run's index in the level before; in the first level, its sequence
    last_runs: Tensor  # each sequence's last run, counted over all levels

    @staticmethod
    def of(
        runs: list[list[range]], parents: list[np.ndarray], last_tokens: np.ndarray, device: torch.device
    ) -> "Levels":
        all_runs = [run for level in runs for run in level]
        tokens = np.concatenate([np.arange(run.start, run.stop) for run in all_runs])
        number_by_last_token = {run[-1]: number for number, run in enumerate(all_runs)}
        bounds = [np.cumsum([0, *map(len, level)]) for level in runs]
        return Levels(
            tokens=on_device(tokens, device),
            places=on_device(tokens.argsort(), device),
            bounds=[(on_device(level, device), torch.from_numpy(level)) for level in bounds],
            parents=[on_device(indices, device) for indices in parents],
            last_runs=on_device(np.array([number_by_last_token[token] for token in last_tokens]), device),
        )


def delta_rule(levels: Levels, before: Tensor | None, *deltas: Tensor) -> tuple[Tensor, Tensor | None]:
    """The outputs for the fields of `Deltas`, and if the sequences' states `before` are given, their states after."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    sizes = [int(on_host[-1]) for _, on_host in levels.bounds]
    by_level = zip(*(tensor.index_select(0, levels.tokens)[None].split(sizes, 1) for tensor in deltas), strict=True)
    states = before
    outputs = []
    end_states = []
    for fields, (bounds, bounds_on_host), parents in zip(by_level, levels.bounds, levels.parents, strict=True):
        level = Deltas(*fields)
        output, states = chunk_gated_delta_rule(
            level.query,
            level.key,
            level.value,
            g=level.log_decay,
            beta=level.rate,
            initial_state=None if states is None else states.index_select(0, parents),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds,
            cu_seqlens_cpu=bounds_on_host,
        )
        outputs.append(output[0])
        end_states.append(states)
    after = None if before is None else torch.cat(end_states).index_select(0, levels.last_runs)
    return torch.cat(outputs).index_select(0, levels.places), after
