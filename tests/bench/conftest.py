import pytest

from jagrec.machine import allocator


@pytest.fixture(autouse=True)
def _allocator_as_it_is(monkeypatch):
    """Benchmarks make malloc keep freed memory, which would outlast a test."""
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: False)
