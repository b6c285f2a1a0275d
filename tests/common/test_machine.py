from pdserve.common.runtime import machine


def test_a_containers_limits_count_and_its_page_cache_does_not(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.available_memory_bytes() > 1000
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (machine.available_memory_bytes(), machine.count_cores()) == (600, 1)
