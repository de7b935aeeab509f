"""Measures and checks each tiny model once in a process, where every run would do so again at its start.

The key is the content of the model's folder, with all that the run has asked of it. Only a result that came with no
word in the log is kept, so every fallback and every refusal is found afresh.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import xxhash

from dschat.utils import log
from dschat.utils.engine import building
from dschat.utils.plan import estimate

MODEL_FILES = ("*config.json", "*.index.json", "*.safetensors", "*.bin", "*.py")
_results = {}


def _content(source):
    """None for an adapter or a model on the hub, whose files are elsewhere."""
    if source.known_shape:
        return source.name, repr(source.rope_scalings)
    if not source.is_local or source.adapter:
        return None
    files = sorted(file for pattern in MODEL_FILES for file in Path(source.name).glob(pattern))
    digests = [xxhash.xxh3_128_digest(file.read_bytes()) for file in files]
    return source.planning, source.trust_remote_code, repr(source.rope_scalings), *digests


def _model_key(spec):
    content = _content(spec.source)
    tuning = spec.tuning and replace(spec.tuning, learning_rate=0, lora_learning_rate=0, weight_decay=0)
    stage = 3 if spec.zero_stage == 3 else 0  # only that one has layers of its own
    return content and (content, replace(spec, source=None, tuning=tuning, zero_stage=stage, offload=False))


def _once(function, spec, settings, *arguments, **options):
    model = _model_key(spec)
    key = function, model, settings, repr(options)
    if key in _results:
        return _results[key]
    with patch.object(log, "say", wraps=log.say) as say, patch.object(log, "warn", wraps=log.warn) as warn:
        result = function(*arguments, **options)
    if model and not say.called and not warn.called:
        _results[key] = result
    return result


def _footprint(spec, dtype, *, measure=estimate.footprint, **options):
    return _once(measure, replace(spec, zero_stage=0), dtype, spec, dtype, **options)


def _checked_once(check):
    def checked(short, *arguments, **options):
        settings = short.model.dtype, short.device, short.paths, repr(arguments)
        return _once(check, short.spec, settings, short, *arguments, **options)

    return checked


@contextmanager
def start_up():
    """Only whole runs are affected. A test that calls a check itself, as `models.load` does, gets the real one."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(estimate, "footprint", _footprint))
        for name in ("check_training_paths", "check_decoding"):
            stack.enter_context(patch.object(building, name, _checked_once(getattr(building, name))))
        yield
