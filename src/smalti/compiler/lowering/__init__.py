"""From scheduled tile IR to thread IR: shared memory is allocated, barriers are placed, and tiles become registers."""
