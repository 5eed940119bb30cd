"""What the automatic check costs a DDP step on one GPU: `python benchmarks/ddp_step.py`.

The check makes the host wait at the end of each backward pass. One rank is the worst case, since no wait for a peer
hides that. Steps with the check, without it and on NCCL take turns.
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

from smalti.distributed.gpu import unchecked

LAYERS, WIDTH, BATCH, LENGTH = 12, 768, 32, 512
ROUNDS, STEPS = 5, 8


def trainer(group):
    layer = nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, batch_first=True, device="cuda")
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, LAYERS), process_group=group)
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(BATCH, LENGTH, WIDTH, device="cuda")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()

    return step


def milliseconds(step):
    step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS * 1e3


def main():
    dist.init_process_group("smalti", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
    ours, theirs, check = trainer(None), trainer(dist.new_group(backend="nccl")), unchecked.check_used_results
    cases = {"smalti": (ours, check), "without the check": (ours, lambda: None), "NCCL": (theirs, lambda: None)}
    times = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (step, replacement) in cases.items():
            unchecked.check_used_results = replacement
            times[name].append(milliseconds(step))
    for name, own in times.items():
        print(f"{name:>17}: {statistics.median(own):.2f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
