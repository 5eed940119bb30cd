"""Devices, streams, modules, the launcher and bundles. Nothing here imports the compiler."""
