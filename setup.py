"""The C extensions. Everything else is declared in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup


def extension(folder: Path) -> Extension:
    """The C files in src/smalti/PACKAGE/native make the module smalti.PACKAGE._native."""
    return Extension(
        f"smalti.{folder.parent.name}._native",
        sources=sorted(map(str, folder.glob("*.c"))),
        depends=sorted(map(str, folder.glob("*.h"))),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden"],
        py_limited_api=True,
    )


setup(
    ext_modules=[extension(folder) for folder in sorted(Path("src/smalti").glob("*/native"))],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
