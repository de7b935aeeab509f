"""A pretend CUDA card, so that the code's CUDA branches run on a CPU. It is no card, and says nothing about speed.

    bash scripts/on_pretend_card.sh COMMAND ...

Every tensor really lives in host RAM, and its storage is marked as on the card or on the host. Mixing the two raises,
waits for the card are counted, and a graph replays its recorded operations on the recorded storages.
docs/testing.md says what this cannot see.
"""

from pretend_card.state import card

__all__ = ["card", "install"]


def install():
    """For the rest of the process. It must come before transformers, deepspeed and dschat are imported."""
    from pretend_card import cuda_api, devices, kernels

    cuda_api.install()
    kernels.install()
    devices.install()
    card.is_installed = True
