"""Pythia-70m in bf16 on the CUDA paths. Its logits pass 1,000, which makes it the hardest small model to get right.

bash scripts/on_pretend_card.sh python scripts/check_pythia.py    # or on a card; it downloads the model
"""

import sys
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import kernel_cases
import models
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dschat.utils.packing import Pack
from dschat.utils.rollout.decode_check import check_decoding
from dschat.utils.rollout.sampling import Sampling

NAME = "EleutherAI/pythia-70m"
CUDA = torch.device("cuda")


@torch.no_grad()
def perplexity_over_fp32s(file: str) -> float:
    """Prints several perplexities, and gives ours in bf16 as a multiple of the exact one."""
    ids = AutoTokenizer.from_pretrained(NAME).encode((ROOT / file).read_text())[:2560]
    texts = [ids[start : start + 256] for start in range(0, len(ids), 256)]
    logprobs = {}
    for dtype in (torch.float32, torch.bfloat16):
        stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, use_kernels=False).to(CUDA)
        logprobs[f"transformers in {dtype}"] = torch.cat([models.plain_logprobs(stock, text) for text in texts])
    for dtype in (torch.bfloat16, torch.float16):
        pack = Pack.predicting(texts, [1] * len(texts), CUDA)
        logprobs[f"dschat in {dtype}"] = models.load(NAME, dtype, CUDA)(pack).logprobs
    found = {name: float((-values.mean()).exp()) for name, values in logprobs.items()}
    print(f"Perplexity on {len(ids):,} tokens of {file}:", ", ".join(f"{name} {p:.1f}" for name, p in found.items()))
    return found["dschat in torch.bfloat16"] / found["transformers in torch.float32"]


def main() -> bool:
    is_right = perplexity_over_fp32s("docs/migration.md") < 1.15
    perplexity_over_fp32s("LICENSE")  # it knows this text by heart, which shows what rounding its attention costs
    model = models.load(NAME, torch.bfloat16, CUDA)
    print(f"With the right kernels: {model.paths}")
    is_right = is_right and model.paths.decoding == "graph"
    for name, kernel in kernel_cases.broken_kernels().items():
        with patch("dschat.utils.model.kernels.decode_kernel.decode_attention", kernel):
            is_rejected = check_decoding(model, Sampling(4, (0,)), with_graphs=False) == "cache"
        print(f"A decode kernel with {name}: {'rejected' if is_rejected else 'ACCEPTED'}")
        is_right = is_right and is_rejected
    return is_right


if __name__ == "__main__":
    sys.exit(not main())
