"""`dschat export --as_classifier`: a reward model that `AutoModelForSequenceClassification` scores as we do."""

import json
from pathlib import Path

from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from dschat.utils import log
from dschat.utils.data.conversation import Conversation, message
from dschat.utils.data.format import Format
from dschat.utils.errors import UserError
from dschat.utils.model import lora
from dschat.utils.model.families import text_config
from dschat.utils.model.files.saving import ModelWriter


class ClassifierWriter(ModelWriter):
    """Such a classifier reads its score at the last token that is not padding, and we read ours before the token that
    closes the answer. So the pad token is the EOS, and the chat template is made to end at the answer's last word."""

    def save(self, folder: Path, save_format: str, writes: bool = True) -> None:
        config, record = self.model.model.config, self.model.spec.record
        if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise UserError(f"transformers has no sequence classifier for the family {config.model_type}.")
        lora.remove_adapters(self.model, merge=True)
        self.tokenizer.pad_token = self.tokenizer.eos_token or self.tokenizer.pad_token
        config.num_labels, config.pad_token_id = 1, self.tokenizer.pad_token_id
        text_config(config).pad_token_id = config.pad_token_id
        config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
        if isinstance(self.tokenizer.chat_template, str):
            self.tokenizer.chat_template = self._ending_at_the_answer(self.tokenizer.chat_template)
        for name in ("prompt_template", "system_prompt", "chat_template_kwargs", "closing_text"):
            if record.get(name):
                log.warn(
                    f"It was trained with the {name} {record[name]!r}. Outside dschat, you must add that yourself."
                )
        super().save(folder, save_format, writes)

    def _ending_at_the_answer(self, source: str) -> str:
        template, chat = Format(self.tokenizer).template, [message("user", "?"), message("assistant", "!")]
        whole = template.render(chat, Conversation(chat), as_prompt=False)
        if not (closing := whole[len(template.without_closing(whole)[0]) :]):
            return source
        is_closed = "messages[-1]['role'] == 'assistant' and not add_generation_prompt"
        is_closed += f" and chat.endswith({json.dumps(closing, ensure_ascii=False)})"
        source = source.removesuffix("\n")  # as Jinja does with a whole template
        return f"{{% set chat %}}\n{source}{{% endset %}}{{{{ chat[:-{len(closing)}] if {is_closed} else chat }}}}"

    def _stored_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        prefix = self.model.model.base_model_prefix
        return {
            "score.weight" if name == "v_head.weight" else f"{prefix}.{name.removeprefix('model.')}": tensor
            for name, tensor in tensors.items()
        }
