"""SmolLM2's plain `generate` on the CPU, stock and after `accelerate`: python benchmarks/cpu_generation.py

The weights are downloaded. Each call makes the same number of tokens, greedily.
"""

import copy
import time
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from smalti import ops
from smalti.cli.bench import timing

MODEL, PROMPT, NEW_TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 32, 5


def seconds(model: Any, prompt: torch.Tensor) -> float:
    start, counts = time.perf_counter(), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **counts)
    return time.perf_counter() - start


if __name__ == "__main__":
    for dtype in torch.float32, torch.bfloat16:
        stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        models = {"stock": stock, "smalti": ops.accelerate(copy.deepcopy(stock))}
        prompt = torch.randint(stock.config.vocab_size, (1, PROMPT), generator=torch.Generator().manual_seed(0))
        calls = {name: partial(seconds, model, prompt) for name, model in models.items()}
        for call in calls.values():
            call()
        times = timing.race(calls, ROUNDS, lambda _: None)
        print(f"{dtype}: stock {times['stock']:.2f} s, speed {times['stock'] / times['smalti']:.2f}")
