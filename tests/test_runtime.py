import jax
import pytest

from mmpo_jax.process import runtime


@pytest.mark.parametrize(("limit", "cleared"), [(100, 1), (200, 0)])
def test_compiled_programs_are_dropped_only_near_the_limit_of_memory_maps(tmp_path, monkeypatch, limit, cleared):
    calls = []
    for name, text in (("_MAPS", "map\n" * 90), ("_MOST_MAPS", str(limit))):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(runtime, name, tmp_path / name)
    monkeypatch.setattr(runtime, "_next_count", 0)
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(1))
    runtime.limit_compiled_programs()
    assert len(calls) == cleared
