"""Mooncake's process group."""

from smalti.compat.mooncake.pg import *  # noqa: F403
