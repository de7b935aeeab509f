"""DeepSpeed-Chat's log lines on the speed of step 3, and the count of FLOPs behind them."""

from collections.abc import Mapping
from typing import NamedTuple

from dschat.utils.flags.rl import RLConfig
from dschat.utils.model.spec import ModelSpec
from dschat.utils.plan.footprint import Footprint


class Work(NamedTuple):
    """The time and the matrix work of one phase."""

    seconds: float
    flops: float  # on one rank


def training_flops_per_token(specs: Mapping[str, ModelSpec], footprints: Mapping[str, Footprint], epochs: int) -> int:
    """Counts the matrix work of scoring a token with each frozen model, and of training the others on it.

    A parameter costs 2 FLOPs forward and 2 backward, and 2 more for its gradient if it trains.
    """
    scoring = 0
    learning = 0
    for role, spec in specs.items():
        if spec.tuning:
            learning += 4 * footprints[role].parameters + 2 * footprints[role].trainable
        else:
            footprint = footprints.get(role, footprints["actor"])  # The reference has the actor's shape.
            scoring += 2 * footprint.parameters
    return scoring + learning * epochs


def speed_lines(
    config: RLConfig,
    *,
    samples: int,
    generating: Work,
    training: Work,
    decode_steps: int,
    weight_bytes: float,
    total_s: float | None = None,
) -> str:
    """Returns the three lines. The bandwidth assumes that each decode step reads the actor's `weight_bytes`."""
    total_s = total_s or (generating.seconds + training.seconds)
    total_tflops = (generating.flops + training.flops) / total_s / 1e12
    end_to_end_line = (
        f"End-to-End => Latency: {total_s:.2f}s, TFLOPs: {total_tflops:.2f}, "
        f"Samples/sec: {samples / total_s:.2f}, Time/seq {total_s / samples:.2f}s, Batch Size: {samples}, "
        f"Total Seq. Length: {config.max_prompt_seq_len + config.max_answer_seq_len}"
    )

    token_ms = 1e3 * generating.seconds / decode_steps
    generating_tflops = generating.flops / generating.seconds / 1e12
    bandwidth = weight_bytes * decode_steps / generating.seconds / 1e9
    generation_line = (
        f"Generation => Latency: {generating.seconds:.2f}s, Per-token Latency {token_ms:.2f} ms, "
        f"TFLOPs: {generating_tflops:.2f}, BW: {bandwidth:.2f} GB/sec, "
        f"Answer Seq. Length: {config.max_answer_seq_len}"
    )

    training_tflops = training.flops / training.seconds / 1e12
    training_line = f"Training   => Latency: {training.seconds:.2f}s, TFLOPs: {training_tflops:.2f}"
    return "\n".join([end_to_end_line, generation_line, training_line])
