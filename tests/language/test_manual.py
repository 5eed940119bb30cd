"""docs/language.md: its examples run, and it names all that the language has."""

import re
from pathlib import Path

import pytest

import smalti.language as T
from smalti.language import peers

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text()


@pytest.mark.parametrize("name", ["interpret", "simulate/sm_90a"])
def test_the_examples_run(load, monkeypatch, name):
    monkeypatch.setenv("SMALTI_TARGET", name)
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert len(examples) > 5
    load("\n".join(examples))


def test_every_name_is_described():
    described = set(re.findall(r"\w+", " ".join(MANUAL.split("`")[1::2])))
    assert set(T.__all__) - described - set(vars(peers)) == set()  # those have a page of their own
