"""DeepSpeed-Chat's lines on speed. They count padded sequences, as its scripts have no other lengths to give."""

from typing import Any

from dschat.step3_rlhf_finetuning.logs import Work, speed_lines
from dschat.utils.engine.zero import count_parameters
from dschat.utils.job import ranks


def _parameters(model: Any) -> int:
    return count_parameters(getattr(model, "module", model)) if model is not None else 0


def print_throughput(hf_model: Any, args: Any, e2e_time: float, rank: int = 0) -> None:
    if rank <= 0:
        parameters, rows = _parameters(hf_model), args.per_device_train_batch_size
        teraflops, speed = 6e-12 * parameters * rows * args.max_seq_len, rows * ranks.count() / e2e_time
        print(
            f"Model Parameters: {parameters / 1e9:.3f} B, Latency: {e2e_time:.2f}s, "
            f"TFLOPs: {teraflops / e2e_time:.2f}, Samples/sec: {speed:.2f}, Time/seq {1 / speed:.2f}s, "
            f"Batch Size: {rows}, Sequence Length: {args.max_seq_len}"
        )


def print_throughput_step3(
    actor_model: Any, critic_model: Any, args: Any, e2e_time: float, gen_exp_time: float, train_time: float,
    rank: int = 0,
) -> None:  # fmt: skip
    """`gen_exp_time` is that of one generation batch."""
    if rank <= 0:
        actor, critic, batches = _parameters(actor_model), _parameters(critic_model), args.generation_batches
        rows, length = (
            args.per_device_generation_batch_size * batches,
            args.max_prompt_seq_len + args.max_answer_seq_len,
        )
        weight_bytes = actor * next(getattr(actor_model, "module", actor_model).parameters()).element_size()
        generating = Work(gen_exp_time * batches, 2 * actor * rows * length)
        training = Work(train_time, 6 * (actor + critic) * rows * length * args.ppo_epochs)
        steps = args.max_answer_seq_len * batches
        print(speed_lines(args, rows * ranks.count(), generating, training, steps, weight_bytes, e2e_time))
