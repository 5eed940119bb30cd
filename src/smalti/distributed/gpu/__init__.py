"""Calls on GPU tensors. The host only queues them; the device decides which ranks took part, or that a call failed.

- `programs` has the kernels, and `kernels` builds them or takes them from a bundle.
- `board` moves data within a host, and `wire` across hosts, through `nccl`. `transport` is what the two share.
- `queue` orders a group's calls on streams, and brings the device and the host back into step after a fault.
"""
