"""Loading tiny models the way that a run does, without an engine."""

from dataclasses import replace
from functools import partial

import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dschat.utils.chunks import Chunks
from dschat.utils.model.checks.training import check_training_paths, short_copy
from dschat.utils.model.files.loading import load_mapped, place
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.rollout.decode_check import check_decoding
from dschat.utils.rollout.decode_loop import DecodeLoop
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.paged_cache import PagedCache, states_of
from dschat.utils.rollout.sampler import Sampler
from dschat.utils.rollout.sampling import Request, Sampling
from dschat.utils.rollout.scheduler import PAGE_TOKENS


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest_new, self.launches = [], 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__.partition(".")[0])
        self.launches += not function.is_view and self.names[-1] != "_unsafe_view"
        if isinstance(result, torch.Tensor) and not function.is_view and not function._schema.is_mutable:
            self.largest_new = max(self.largest_new, result.nbytes)
        return result


def load(folder, dtype=torch.float32, device=tiny.CPU, zero_stage=0, four_bit=False, **tuning):
    """With a `zero_stage`, it has that stage's layers, but is not sharded."""
    spec = ModelSpec("actor", ModelSource(str(folder), "--actor"), "language", tuning=Tuning("actor_", **tuning))
    spec = replace(spec, zero_stage=zero_stage, four_bit=four_bit)
    model = load_mapped(spec, dtype, device)
    short = short_copy(model, dtype, device)
    short.paths = check_training_paths(short, "actor")
    model.paths = replace(short.paths, decoding=check_decoding(short, Sampling(4, (0,))))
    place(model, dtype, device)
    return model


@torch.no_grad()
def move_adapters(model, size=0.3):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=size)


def kept(found, exact):
    """The share of an exact change that is in the one found, whatever noise is there too."""
    return float((found.detach().double() * exact.detach()).sum() / exact.detach().double().square().sum())


def texts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 300, (length,), generator=generator).tolist() for length in lengths]


def sampler(model, **chunks):
    return Sampler(model, Chunks(**chunks))


def played(sampler, requests, reply=None):
    """Each request's turns. `reply` gets a request's number and its answer."""
    episodes = [sampler.add(request, reply and partial(reply, number)) for number, request in enumerate(requests)]
    sampler.finish()
    return [episode.turns for episode in episodes]


def answered(sampler, requests):
    return [turns[0] for turns in played(sampler, requests)]


def answer(model, prompts, sampling, **chunks):
    return [group[0] for group in sampler(model, **chunks).sample(prompts, sampling)]


def loaded_slots(model, prompts, sampling, device):
    """Prefilled, and ready for the first steps."""
    episodes = [Episode(Request(prompt, sampling, 0)) for prompt in prompts]
    cache = PagedCache(model, states_of(model, device), PAGE_TOKENS, device)
    rollout = DecodeLoop(cache, episodes, sampling, Chunks())
    rollout.refill()
    rollout.slots.load(rollout.scheduler.reserve(4), [episode.next_uniforms(4) for episode in episodes])
    return rollout.slots


def plain_logprobs(model, text, start=1):
    """Of the tokens from `start` on, by the stock forward of a transformers model."""
    ids = torch.tensor([text], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)[:-1].gather(1, ids[0, 1:, None])[start - 1 :, 0]


def gradients(model, loss, like=None):
    """Of the parameters that train in it, or in the model that it is `like`."""
    names = [name for name, parameter in (like or model).named_parameters() if parameter.requires_grad]
    trained = {name: model.get_parameter(name) for name in names}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))
