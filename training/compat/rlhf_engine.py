"""DeepSpeed-Chat's name for step 3's models."""

from typing import Any

from dschat.entry import use_expandable_segments
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.inputs import Inputs
from dschat.step3_rlhf_finetuning.models import CRITIC_FLAGS, Models, build_models
from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.engine.frozen import Frozen
from dschat.utils.memory.sizing import size_run
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.packing import Chunks

__all__ = ["CRITIC_FLAGS", "DeepSpeedRLHFEngine"]

use_expandable_segments()  # on import, since a script uses the card before it builds the engine


class DeepSpeedRLHFEngine(Models):
    """`args` is any object with step 3's flags as attributes; `num_total_iters` is the number of updates."""

    def __init__(
        self, actor_model_name_or_path: str, critic_model_name_or_path: str | None, tokenizer: Tokenizer, args: Any,
        num_total_iters: int, *, inputs: Inputs | None = None, chunks: Chunks | None = None,
    ) -> None:  # fmt: skip
        paths = {
            "actor_model_name_or_path": actor_model_name_or_path,
            "critic_model_name_or_path": critic_model_name_or_path,
        }
        self.config = config = RLHFConfig.from_args(args, **{name: path and str(path) for name, path in paths.items()})
        self.args, self.num_total_iters = args, num_total_iters
        zero.join_job(config.stall_timeout)
        self.inputs = inputs or Inputs(config, tokenizer)
        chunks = chunks or size_run(config, self.inputs.workload(config), self.inputs.workload).chunks
        super().__init__(**vars(build_models(config, self.inputs, chunks, int(num_total_iters))))
        # The original's script calls this under --enable_mixed_precision_lora.
        vars(self.actor.optimizer)["quantize_nontrainable_params"] = lambda: log.say(
            "--enable_mixed_precision_lora has no effect: frozen weights keep --dtype; see args.load_in_4bit."
        )

    @property
    def ref(self) -> Frozen | None:
        return self.reference

    @ref.setter
    def ref(self, reference: Frozen | None) -> None:
        self.reference = reference
