"""What users pass as `pg_options`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from smalti.distributed._native import MAX_RANKS
from smalti.distributed.control.addresses import split_address
from smalti.distributed.errors import UsageError


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _port_variable() -> int:
    text = _variable("SMALTI_PORT") or "0"
    if not text.isdecimal():
        raise UsageError(f"SMALTI_PORT must be a port number, not {text!r}")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a job treats failures, and how its ranks find each other. A sub-group reads only `on_failure`."""

    max_ranks: int | None = None
    """How many ranks the job may grow to. By default, its first size."""
    min_ranks: int | None = None
    """Go on after a failure if and only if this many ranks are left, in place of a majority."""
    on_failure: Literal["raise", "continue"] = "raise"
    heartbeat_timeout: float = 5.0
    """Seconds of silence after which a rank is evicted."""
    is_extension: bool = False
    """This process joins a running job. Giving `seeds` implies it."""
    seeds: Sequence[str] = field(default_factory=lambda: (_variable("SMALTI_SEEDS") or "").replace(",", " ").split())
    """The "HOST:PORT" of some ranks of a running job. One live one is enough."""
    secret: str | None = field(default_factory=lambda: _variable("SMALTI_SECRET"), repr=False)
    """Without one, rank 0 draws a secret and hands it out through torch's store."""
    address: str | None = field(default_factory=lambda: _variable("SMALTI_ADDRESS"))
    """The local address to listen on. By default, the one that leads to the store or the seeds."""
    port: int = field(default_factory=_port_variable)
    """Rank r listens on `port + r`. With 0, on any free port."""
    host_id: str | None = field(default_factory=lambda: _variable("SMALTI_HOST_ID"))
    """Ranks share memory only if they have the same one, and the same kernel, network namespace and user."""
    gpu_staging_bytes: int = 32 << 20
    """How much of a call on GPUs within a host moves in one round. Each group takes three times this on each GPU."""
    bundle: str | None = field(default_factory=lambda: _variable("SMALTI_COLLECTIVES_BUNDLE"))
    """A file from `save_kernels`, which spares the ranks from compiling."""

    def __post_init__(self) -> None:
        if type(self.gpu_staging_bytes) is not int or not 1 << 16 <= self.gpu_staging_bytes <= 1 << 36:
            raise UsageError(f"gpu_staging_bytes must be from 64 KiB to 64 GiB, not {self.gpu_staging_bytes!r}")
        for name in ("max_ranks", "min_ranks"):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and 1 <= value <= MAX_RANKS):
                raise UsageError(f"{name} must be a whole number from 1 to {MAX_RANKS}, not {value!r}")
        if self.on_failure not in ("raise", "continue"):
            raise UsageError(f'on_failure must be "raise" or "continue", not {self.on_failure!r}')
        if not isinstance(self.heartbeat_timeout, int | float) or not 0.05 <= self.heartbeat_timeout < math.inf:
            raise UsageError(f"heartbeat_timeout must be 0.05 or more, in seconds, not {self.heartbeat_timeout!r}")
        if type(self.port) is not int or not 0 <= self.port <= 65535:
            raise UsageError(f"port must be from 0 to 65535, not {self.port!r}")
        if self.secret is not None and not (isinstance(self.secret, str) and self.secret):
            raise UsageError("secret must be a string that is not empty")
        if isinstance(self.seeds, str):
            raise UsageError(f"seeds must be a list of addresses, such as [{self.seeds!r}]")
        for seed in self.seeds:
            split_address(seed)
