"""Writes the README.md of a saved model. It quotes neither the data nor any path."""

from pathlib import Path

import yaml

from dschat.utils.model.spec import ModelSpec

LANGUAGE_MODEL = """\
```python
from transformers import pipeline

generate = pipeline("text-generation", "THIS_FOLDER")
print(generate({prompt})[0]["generated_text"])
```
"""
REWARD_MODEL = """\
```python
from transformers import pipeline

score = pipeline("text-classification", "THIS_FOLDER", function_to_apply="none")
print(score({text})[0]["score"])
```
"""
CHAT = '[{"role": "user", "content": "A question"}]'
SCORED_CHAT = (
    'score.tokenizer.apply_chat_template([{"role": "user", "content": "A question"}, '
    '{"role": "assistant", "content": "An answer"}], tokenize=False), add_special_tokens=False'
)
IN_ORIGINAL_LAYOUT = (
    "Its weights have DeepSpeed-Chat's names, so transformers cannot load them. `dschat export --as_classifier` "
    "converts it.\n"
)
LAYOUT_SETTINGS = ("prompt_template", "system_prompt", "closing_text")


def _front_matter(is_reward: bool, base_model: str | None) -> str:
    """Returns the YAML header that the hub reads."""
    header = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if is_reward else "text-generation",
        "tags": ["dschat"],
    }
    if base_model:
        header["base_model"] = base_model
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n"


def write_card(spec: ModelSpec, folder: Path, in_original_layout: bool) -> None:
    """`in_original_layout` says that a reward model's weights have DeepSpeed-Chat's names."""
    is_chat = spec.record.get("has_chats")
    is_reward = spec.head == "value"
    base_model = spec.record["base_model"]  # a hub id, or None
    kind = "a reward model" if is_reward else "a language model"
    origin = f", from {base_model}" if base_model else ""
    parts = [
        _front_matter(is_reward, base_model),
        f"This is {kind} that was trained with dschat{origin}. "
        "The licence of the model that it started from applies to it.\n",
    ]
    if not is_reward:
        parts.append(LANGUAGE_MODEL.format(prompt=CHAT if is_chat else '"A question"'))
    elif in_original_layout:
        parts.append(IN_ORIGINAL_LAYOUT)
    else:
        parts.append(REWARD_MODEL.format(text=SCORED_CHAT if is_chat else '"A question\\nAn answer"'))

    settings = " and ".join(f"`{name}`" for name in LAYOUT_SETTINGS if spec.record.get(name))
    if is_chat:
        parts.append(
            "It reads chats. Its chat template adds any system prompt and arguments that it was trained with.\n"
        )
    elif settings:
        parts.append(f"It reads plain text, laid out with the {settings} under `dschat` in config.json.\n")
    (folder / "README.md").write_text("\n".join(parts), encoding="utf-8")
