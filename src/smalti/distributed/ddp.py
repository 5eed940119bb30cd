"""DistributedDataParallel on a group that may shrink and grow."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket

from smalti.distributed.group import Group
from smalti.distributed.untraced import untraced


@untraced
def average_hook(group: dist.ProcessGroup | None, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `register_comm_hook`. DDP itself divides by the group's size, which counts the ranks that are gone.

    This is right among any ranks, so after the call that loses one it goes on, whether or not the loss is accepted.
    """
    group = group or dist.group.WORLD
    if isinstance(group, Group):
        work = group.average(bucket.buffer())
    else:
        work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future
