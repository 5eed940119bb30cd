"""What the compiler made of each line of a kernel, and why: as data, as text and as a page. See docs/tuning.md."""

from smalti.explain.explanation import Explanation, explain_program

__all__ = ["Explanation", "explain_program"]
