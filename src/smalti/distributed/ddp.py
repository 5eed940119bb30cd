"""DistributedDataParallel on a group that may shrink and grow."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket


def average_hook(group: dist.ProcessGroup | None, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `register_comm_hook`. DDP itself divides by the group's size, which counts the ranks that are gone."""
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future
