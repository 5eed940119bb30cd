"""Mooncake gives its process group's names under this path too."""

from smalti.compat.mooncake.pg import *  # noqa: F403
