import psutil
import pytest

from raydata_stats.driver.machine import available_memory, usable_cores


@pytest.mark.parametrize("folder", ["", "job/"], ids=["container", "job_around_a_task"])
def test_a_version_2_limit_counts_and_cached_files_do_not(write, tmp_path, folder):
    write("0::/job/task\n", "proc/self/cgroup")
    write("max\n", "sys/fs/cgroup/job/task/memory.max")
    for name, text in {"max": "9000", "current": "5000", "stat": "anon 4000\ninactive_file 1000"}.items():
        write(f"{text}\n", f"sys/fs/cgroup/{folder}memory.{name}")
    assert available_memory(tmp_path) == 5000


def test_a_version_1_limit_counts(write, tmp_path):
    write("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n", "proc/self/cgroup")
    files = {"limit_in_bytes": "9000", "usage_in_bytes": "5000", "stat": "total_inactive_file 0"}
    for name, text in files.items():
        write(f"{text}\n", f"sys/fs/cgroup/memory/memory.{name}")
    assert available_memory(tmp_path) == 4000


def test_without_a_limit_it_is_the_machines(tmp_path):
    assert available_memory(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.5)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/", {"cpu.max": "150000 100000"}),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "5", "cpu,cpuacct/cpu.cfs_period_us": "10"}),
    ],
)
def test_a_limit_on_cores_counts(write, tmp_path, group, files):
    write(f"{group}\n", "proc/self/cgroup")
    for name, text in files.items():
        write(f"{text}\n", f"sys/fs/cgroup/{name}")
    assert usable_cores(tmp_path) == 1
