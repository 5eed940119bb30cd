"""Transports: how a fixed set of ranks moves bytes for as long as one view lasts."""
