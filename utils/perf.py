"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.perf`."""

from dschat.compat.perf import print_throughput, print_throughput_step3

__all__ = ["print_throughput", "print_throughput_step3"]
