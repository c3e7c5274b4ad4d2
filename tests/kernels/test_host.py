import pytest

from halfbyte.kernels.host import GIB, available_memory


@pytest.mark.parametrize(
    ("limit_file", "held_key"), [("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")]
)
def test_what_a_containers_other_processes_hold_is_not_available(tmp_path, limit_file, held_key):
    limit = tmp_path / limit_file
    limit.parent.mkdir(exist_ok=True)
    limit.write_text(f"{64 * GIB}\n")
    limit.with_name("memory.stat").write_text(f"file 9000\n{held_key} {64 * GIB - 1000}\n{held_key}_thp 0\n")
    assert available_memory(tmp_path) == 1000
