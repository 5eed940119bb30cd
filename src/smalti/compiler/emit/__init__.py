"""Printers: IR to source text.

The C family is one printer in layers. `expressions` and `statements` print plain C, `device` adds what all GPU
dialects share, and each dialect's module adds its own instructions. What differs between dialects is mostly kept in
the small headers of include/, from which `helpers` takes just the definitions that a program uses.
"""
