"""The expander: it writes the code that a schedule's roles, stages and channels stand for.

`roles` gives each role a body of its own, `loops` writes prologue, steady state and drain, and `mbarriers` lowers the
channels between roles.
"""
