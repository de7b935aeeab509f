"""How fast a device works, and so how long some counted work takes on it."""

import re
from dataclasses import dataclass

import torch

ATTENTION_SHARE = 0.5  # of the rate of large products, that attention reaches


@dataclass(frozen=True)
class Work:
    """What one rank has to do."""

    flops: float = 0  # in products with weights
    attention_flops: float = 0
    bytes: float = 0  # read and written in the device's memory
    launches: float = 0  # operations that the host starts one by one
    replayed: float = 0  # operations that a CUDA graph starts
    link_bytes: float = 0  # received from other ranks
    calls: float = 0  # collective ones
    transferred_bytes: float = 0  # between the card and host RAM
    host_bytes: float = 0  # read and written in host RAM, by an offloaded optimizer

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: amount + getattr(other, name) for name, amount in vars(self).items()})

    def __mul__(self, times: float) -> "Work":
        return Work(**{name: amount * times for name, amount in vars(self).items()})


@dataclass(frozen=True)
class Rates:
    """What a device sustains in a second. Those of cards are for 16 bits."""

    name: str
    memory_gib: float
    flops: float
    bandwidth: float
    link: float  # the bytes that it receives from the other cards of its node
    transfer: float = 20e9  # to or from host RAM
    network: float = 12e9  # as `link`, where there are several nodes
    host_bandwidth: float = 20e9  # one rank's share
    launch_s: float = 12e-6
    replay_s: float = 2.5e-6  # between two operations of a graph
    call_s: float = 40e-6
    is_measured: bool = False

    @property
    def is_card(self) -> bool:
        return self.name != "CPU"

    def seconds(self, work: Work) -> float:
        """A card works while the host launches. All else is added up, though some of it may overlap."""
        products = (work.flops + work.attention_flops / ATTENTION_SHARE) / self.flops
        device = products + work.bytes / self.bandwidth + work.replayed * self.replay_s
        host = work.launches * self.launch_s
        between_ranks = work.link_bytes / self.link + work.calls * self.call_s
        offloaded = work.transferred_bytes / self.transfer + work.host_bytes / self.host_bandwidth
        return (max(device, host) if self.is_card else device + host) + between_ranks + offloaded


# The H200's products and bandwidth are measured. All else is estimated from the makers' figures: about 70% of the peak
# of products, and 85% of the bandwidth.
CARDS = {
    rates.name: rates
    for rates in (
        Rates("A100", 79, flops=240e12, bandwidth=1.7e12, link=200e9),
        Rates("A100-40", 39, flops=240e12, bandwidth=1.3e12, link=200e9),
        Rates("H100", 79, flops=650e12, bandwidth=2.9e12, link=350e9, transfer=45e9),
        Rates("H200", 139, flops=677e12, bandwidth=4.25e12, link=350e9, transfer=45e9),
        Rates("B200", 178, flops=1400e12, bandwidth=6.6e12, link=650e9, transfer=45e9),
        Rates("L40S", 44, flops=220e12, bandwidth=0.73e12, link=12e9),
        Rates("A6000", 47, flops=110e12, bandwidth=0.65e12, link=12e9),
        Rates("L4", 22, flops=60e12, bandwidth=0.25e12, link=12e9),
        Rates("T4", 14.5, flops=25e12, bandwidth=0.26e12, link=6e9, transfer=11e9),
        Rates("3090", 23, flops=65e12, bandwidth=0.8e12, link=10e9),
        Rates("4090", 23, flops=150e12, bandwidth=0.9e12, link=10e9),
        Rates("5090", 31, flops=200e12, bandwidth=1.5e12, link=20e9, transfer=45e9),
    )
}
USUAL_CARD = CARDS["A100"]
CPU = Rates("CPU", 0, flops=80e9, bandwidth=12e9, link=0.8e9, network=0.8e9, launch_s=15e-6, call_s=500e-6)


def listed_rates(device: torch.device) -> Rates:
    """The table's rates for a device. A card that it lacks is taken for the one that is nearest in memory.

    All choices are made by these, and never by measured ones, so a run repeats exactly.
    """
    if device.type == "cpu":
        return CPU
    if device.type == "meta":
        return USUAL_CARD
    card = torch.cuda.get_device_properties(device)
    words = re.split(r"\W+", card.name)
    named = [rates for name, rates in CARDS.items() if name.partition("-")[0] in words]
    return min(named or CARDS.values(), key=lambda rates: abs(rates.memory_gib - card.total_memory / 2**30))
