def get_limit() -> int: ...
def set_limit(count: int, /) -> None: ...
def spread_address() -> int:
    """The address of pool.h's `spread`."""

def set_interrupt_check(address: int, /) -> None:
    """Set pool.h's `is_interrupted`."""
