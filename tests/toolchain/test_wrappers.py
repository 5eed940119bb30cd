import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from smalti.toolchain import (
    Assembly,
    CachingProvider,
    CompositeProvider,
    DeferredRelocationProvider,
    Options,
    Provider,
    Ptx,
    RelocatableModule,
    ToolchainError,
    link_in_parallel,
)
from smalti.toolchain.programs import ToolFailed


class Recorder(Provider):
    """Its output spells out what was done, and by whom."""

    def __init__(self, name, relocatable=True, link=True, meanwhile=lambda: None):
        self.name, self.supports_relocatable, self.supports_link = name, relocatable, link
        self.calls, self.meanwhile = [], meanwhile

    def _did(self, text):
        self.calls.append(text)
        self.meanwhile()
        return f"{self.name}.{text}".encode()

    def compile(self, arch, ptx, options=None):
        return Assembly(self._did(f"compile({ptx.text})"))

    def compile_to_relocatable(self, arch, ptx, options=None):
        return RelocatableModule(self._did(f"relocate({ptx.text})"))

    def compile_and_link(self, arch, inputs, options=None):
        parts = (module.text if isinstance(module, Ptx) else module.cubin.decode() for module in inputs)
        return Assembly(f"{self.name}.link({', '.join(parts)})".encode())


def test_composite_gives_each_operation_to_the_first_that_has_it():
    members = [Recorder("a", False, False), Recorder("b", True, False), Recorder("c"), Recorder("d")]
    provider = CompositeProvider(members)
    assert provider.compile("sm_80", Ptx("x")).cubin == b"a.compile(x)"
    assert link_in_parallel(provider, "sm_80", [Ptx("x"), Ptx("y")]).cubin == b"c.link(b.relocate(x), b.relocate(y))"
    alone = CompositeProvider(members[:1])
    assert not alone.supports_link and not alone.supports_relocatable
    with pytest.raises(ToolchainError, match="does not support compile_and_link"):
        alone.compile_and_link("sm_80", [Ptx("x")])
    with pytest.raises(ToolchainError, match="does not support compile_to_relocatable"):
        alone.compile_to_relocatable("sm_80", Ptx("x"))


def test_deferred_modules_are_assembled_by_the_link():
    provider = DeferredRelocationProvider(Recorder("a", relocatable=False))
    inputs = [provider.compile_to_relocatable("sm_80", Ptx("x")), Ptx("y"), RelocatableModule(b"real")]
    assert provider.compile_and_link("sm_80", inputs).cubin == b"a.link(x, y, real)"
    for unfit in (Recorder("a"), Recorder("a", False, False)):
        with pytest.raises(ToolchainError):
            DeferredRelocationProvider(unfit)


def test_sixteen_modules_are_assembled_at_the_same_time():
    everyone = threading.Barrier(16, timeout=60)
    provider = Recorder("a", meanwhile=everyone.wait)
    linked = link_in_parallel(provider, "sm_80", [Ptx(str(index)) for index in range(16)], workers=16)
    assert linked.cubin.decode() == f"a.link({', '.join(f'a.relocate({index})' for index in range(16))})"


def test_caching_compiles_once_for_all_threads_and_tells_requests_apart():
    inner = Recorder("a", meanwhile=lambda: time.sleep(0.02))
    provider = CachingProvider(inner)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: provider.compile("sm_80", Ptx("x")), range(8))) == {Assembly(b"a.compile(x)")}
    assert len(inner.calls) == 1
    provider.compile("sm_90", Ptx("x"))
    provider.compile("sm_80", Ptx("x"), Options(extra_flags=["-O1"]))
    provider.compile("sm_80", Ptx("y"))
    for _ in range(2):
        assert provider.compile_and_link("sm_80", [Ptx("x")]).cubin == b"a.link(a.relocate(x))"
    assert len(inner.calls) == 5


@pytest.mark.parametrize(("kind", "calls"), [(ToolFailed, 1), (ToolchainError, 2)])
def test_caching_remembers_a_refusal_but_not_a_crash(kind, calls):
    def fail():
        raise kind("no", "the log")

    inner = Recorder("a", meanwhile=fail)
    provider = CachingProvider(inner)
    for _ in range(2):
        with pytest.raises(ToolchainError, match="the log"):
            provider.compile("sm_80", Ptx("x"))
    assert len(inner.calls) == calls


def test_caching_forgets_what_was_used_least_recently():
    inner = Recorder("a")
    provider = CachingProvider(inner, capacity=2)
    for text in "xyxzxy":
        provider.compile("sm_80", Ptx(text))
    assert inner.calls == [f"compile({text})" for text in "xyzy"]
