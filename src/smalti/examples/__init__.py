"""The programs of the repository's examples/ folder, which `smalti bench` and `smalti demo` run.

A build copies them here (see setup.py). In a checkout they are imported from where they stand.
"""

from pathlib import Path

_HERE = Path(__file__).parent
if not (_HERE / "matmul.py").exists():
    __path__.append(str(_HERE.parents[2] / "examples"))
