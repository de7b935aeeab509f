"""Checks that transformers 4.57 gets the same tokens and logits from actors that dschat has saved.

pip install --target build/transformers4 "transformers==4.57.*"
python scripts/check_transformers4.py build/transformers4
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEXT = "The cat,  안녕 12345\n<|endoftext|> is red."


def read(folder: Path) -> dict[str, object]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    with torch.no_grad():
        return {"ids": ids["input_ids"], "logits": AutoModelForCausalLM.from_pretrained(folder)(**ids).logits}


def compare(folders: list[Path]) -> None:
    import torch
    import transformers

    assert transformers.__version__.startswith("4.")
    for folder in folders:
        torch.testing.assert_close(read(folder), torch.load(folder / "wanted.pt"), atol=1e-4, rtol=1e-4)
        print(f"{folder.name}: the same under transformers {transformers.__version__}")


def main(old_transformers: str, scratch: Path) -> None:
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    import tiny
    import torch

    data = tiny.write_jsonl(scratch / "rows.jsonl", tiny.pairs(40))
    for family in tiny.REGISTERED:
        start = tiny.language_model(
            scratch / "start" / family, family, "tiny-opt" if family in ("opt", "llama") else "tiny-neox"
        )
        ids = read(Path(start))["ids"]
        tiny.run(
            "sft",
            model_name_or_path=start,
            data_path=data,
            lora_dim=4,
            max_seq_len=32,
            dtype="fp32",
            output_dir=scratch / family,
        )
        torch.save(wanted := read(scratch / family), scratch / family / "wanted.pt")
        torch.testing.assert_close(wanted["ids"], ids)
    folders = [str(scratch / family) for family in tiny.REGISTERED]
    subprocess.run(
        [sys.executable, __file__, "--compare", *folders], env=os.environ | {"PYTHONPATH": old_transformers}, check=True
    )


if __name__ == "__main__":
    if sys.argv[1] == "--compare":
        compare([Path(folder) for folder in sys.argv[2:]])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(sys.argv[1], Path(folder))
