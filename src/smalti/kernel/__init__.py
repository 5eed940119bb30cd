"""From a traced program to something that can be called: targets, back ends, `compile`, `jit` and `Kernel`."""
