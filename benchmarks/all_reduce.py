"""all_reduce of CPU tensors beside Gloo and MPI: `PYTHONPATH=tests python benchmarks/all_reduce.py [HOSTS]`.

HOSTS has a letter for each rank: "aa" is two ranks on one host, and "ab" two network namespaces, which takes root.
smalti and Gloo take turns in the same processes. MPI is timed after them, if mpi4py and MPICH are installed.
"""

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist

SIZES = {"8 B": 8, "64 KiB": 64 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
ROUNDS = 15
LAUNCHER = "mpiexec.hydra"  # MPICH's


def microseconds(functions, size, ranks):
    """For each function, the median over the rounds of the mean time of a call."""
    times = [[] for _ in functions]
    calls = max(1, min(100, (16 << 20) // size))
    tensor = torch.empty(size // 4)
    for _ in range(ROUNDS):
        for function, own in zip(functions, times, strict=True):
            function(tensor.fill_(1))
            assert tensor.eq(ranks).all()
            function(tensor.zero_())
            start = time.perf_counter()
            for _ in range(calls):
                function(tensor)
            own.append((time.perf_counter() - start) / calls * 1e6)
    return list(map(statistics.median, times))


def beside_gloo(_, interface):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    functions = dist.all_reduce, partial(dist.all_reduce, group=dist.new_group(backend="gloo"))
    return [microseconds(functions, size, dist.get_world_size()) for size in SIZES.values()]


def under_mpiexec():
    from mpi4py import MPI

    def function(tensor):
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())

    times = [microseconds([function], size, MPI.COMM_WORLD.size)[0] for size in SIZES.values()]
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps([MPI.get_vendor()[0], times]))


def main(hosts="aa", where="namespaces"):
    from distributed.cluster import Cluster
    from distributed.network import Network

    apart = len(set(hosts)) > 1
    with (
        Network(hosts) if apart and where == "namespaces" else nullcontext() as network,
        Cluster(hosts, network=network) as cluster,
    ):
        times = cluster.run(beside_gloo, "wire" if network else "lo")[0]
    for name, (ours, gloo) in zip(SIZES, times, strict=True):
        print(f"{name:>7}: smalti {ours:9.1f} us, Gloo {gloo:9.1f} us, {gloo / ours:5.2f} times as fast")
    if not apart and shutil.which(LAUNCHER) and importlib.util.find_spec("mpi4py"):
        command = [LAUNCHER, "-n", str(len(hosts)), sys.executable, __file__, "--mpi"]
        vendor, theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        for name, mpi, (_, gloo) in zip(SIZES, theirs, times, strict=True):
            print(f"{name:>7}: {vendor} {mpi:9.1f} us, {gloo / mpi:5.2f} times as fast as Gloo")


if __name__ == "__main__":
    under_mpiexec() if sys.argv[1:] == ["--mpi"] else main(*sys.argv[1:])
