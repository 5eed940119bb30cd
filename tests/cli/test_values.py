import math

import pytest

from smalti import SmaltiError
from smalti.cli.values import read_arguments


def kernel(plain, causal=False, size=8, scale=1.0, mode="sum", bias=None, *, flag: "bool | None" = None):
    pass


@pytest.mark.parametrize(
    ("name", "words", "value"),
    [
        ("causal", "false FALSE False no off 0 n", False),
        ("causal", "true True yes ON 1", True),
        ("flag", "off false", False),
        ("plain", "false", False),
        ("plain", "(false,[True,none])", (False, [True, None])),
        ("plain", "float16 'float16'", "float16"),
        ("plain", "'no'", "no"),
        ("scale", "-inf -Inf", -math.inf),
        ("size", "4_096 0x1000", 4096),
        ("mode", "none", "none"),
        ("mode", "2d", "2d"),
        ("mode", "128", "128"),
        ("bias", "none null None", None),
    ],
)
def test_words_are_read_as_they_are_meant(name, words, value):
    for word in words.split():
        assert repr(read_arguments(kernel, [f"{name}={word}"])) == repr(([], {name: value}))


def test_a_union_takes_each_of_its_types():
    def tiled(tile: "Union[int, str]" = 64):  # noqa: F821
        pass

    assert [read_arguments(tiled, [word])[0] for word in ("auto", "32")] == [["auto"], [32]]


def test_positional_words_follow_their_parameters():
    assert read_arguments(kernel, ["-3", "off"]) == ([-3, False], {})


@pytest.mark.parametrize(
    "words",
    [
        *("causal=flase", "causal=2", "causal=", "size=4k", "size=010", "size=2**10", "scale=half", "plain=off"),
        *("plain=none", "plain=(64,64", "plain=", "bias=no", "--causal=false", "--causal", "size=1 size=2"),
        *("size=8,192", "scale=0,5", "flag=2"),
    ],
)
def test_what_could_be_misread_is_refused(words):
    with pytest.raises(SmaltiError):
        read_arguments(kernel, words.split())
