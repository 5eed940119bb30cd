"""Calls on GPU tensors. The host only queues them; the device decides which ranks took part, or that a call failed.

- `programs` has the kernels, `layout` their words, and `kernels` builds them or takes them from a bundle.
- `board` moves data within a host, and `wire` across hosts, through `nccl` and its `graphs`. Both are a `transport`.
- A `queue` orders calls on `streams`. A group has one for its collectives, and one in each `channel` of sends.
- `port` holds a group's queue and `channels`, and brings the device and the host back into step after `faults`.
"""
