"""Replaces itself with smalti."""

from smalti.compat import install

install()
