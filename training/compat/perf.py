"""DeepSpeed-Chat's lines on speed. They count padded sequences, as its scripts have no other lengths to give."""

from typing import Any

from dschat.utils.engine.zero import count_parameters
from dschat.utils.job import ranks
from dschat.utils.rl.reporting.speed import Work, speed_lines


def _parameter_count(model: Any) -> int:
    if model is None:
        return 0
    return count_parameters(getattr(model, "module", model))


def print_throughput(hf_model: Any, args: Any, e2e_time: float, rank: int = 0) -> None:
    """Prints the speed of one batch of step 1 or 2."""
    if rank > 0:
        return
    parameters = _parameter_count(hf_model)
    rows = args.per_device_train_batch_size
    teraflops = 6e-12 * parameters * rows * args.max_seq_len
    samples_per_s = rows * ranks.count() / e2e_time
    print(
        f"Model Parameters: {parameters / 1e9:.3f} B, Latency: {e2e_time:.2f}s, "
        f"TFLOPs: {teraflops / e2e_time:.2f}, Samples/sec: {samples_per_s:.2f}, "
        f"Time/seq {1 / samples_per_s:.2f}s, Batch Size: {rows}, Sequence Length: {args.max_seq_len}"
    )


def print_throughput_step3(
    actor_model: Any,
    critic_model: Any,
    args: Any,
    e2e_time: float,
    gen_exp_time: float,
    train_time: float,
    rank: int = 0,
) -> None:
    """Prints the speed of one round of step 3. `gen_exp_time` is the time of one generation batch."""
    if rank > 0:
        return
    actor_parameters = _parameter_count(actor_model)
    trained_parameters = actor_parameters + _parameter_count(critic_model)
    batches = args.generation_batches
    rows = args.per_device_generation_batch_size * batches
    tokens = rows * (args.max_prompt_seq_len + args.max_answer_seq_len)
    first_weight = next(getattr(actor_model, "module", actor_model).parameters())
    lines = speed_lines(
        args,
        samples=rows * ranks.count(),
        generating=Work(gen_exp_time * batches, 2 * actor_parameters * tokens),
        training=Work(train_time, 6 * trained_parameters * tokens * args.ppo_epochs),
        decode_steps=args.max_answer_seq_len * batches,
        weight_bytes=actor_parameters * first_weight.element_size(),
        total_s=e2e_time,
    )
    print(lines)
