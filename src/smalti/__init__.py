"""A compiler and runtime for GPU tile programs."""

from smalti.errors import ArgumentError, CompileError, PerformanceWarning, SmaltiError

__all__ = ["ArgumentError", "CompileError", "PerformanceWarning", "SmaltiError"]
