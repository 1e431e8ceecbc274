import gc
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
import warnings

import pytest
import torch

import firesteel
from firesteel import _cache
from firesteel.__main__ import main
from oracle import assert_same


def counts(size=37, device="cpu", **options):
    """The kernels compiled and loaded, in a process that has none."""
    torch.compiler.reset()
    gc.collect()
    x, before = torch.randn(5, size, device=device), firesteel.stats()

    def function(x):
        return x.softmax(-1), (x * 3).sum(0)

    assert_same(torch.compile(function, backend="firesteel", options=options)(x), function(x))
    return tuple(firesteel.stats()[key] - before[key] for key in ("kernels_compiled", "kernels_loaded"))


def entries(folder):
    return sorted(folder.glob("*/*"))


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["firesteel", "cache", *words])
        assert main() == status
        return "".join(capsys.readouterr())

    return run


def test_kernels_are_loaded_from_a_private_folder(cache_folder):
    assert counts() == (2, 0)
    assert counts() == (0, 2)
    assert cache_folder.stat().st_mode & 0o777 == 0o700


def test_the_cache_can_be_switched_off(cache_folder, monkeypatch):
    assert counts(cache=False) == (2, 0)
    monkeypatch.setenv("FIRESTEEL_DISABLE_CACHE", "1")
    assert counts(cache=True) == (2, 0)
    assert not cache_folder.exists()


def test_a_copy_of_the_folder_serves(cache_folder, tmp_path):
    counts()
    copy = shutil.copytree(cache_folder, tmp_path / "100% «другой» folder")
    shutil.rmtree(cache_folder)
    assert counts(cache_dir=copy) == (0, 2)
    assert counts(size=38, cache_dir=copy) == (2, 0)


def test_another_pytorch_is_a_miss_that_the_log_explains(cache_folder, monkeypatch, caplog):
    counts()
    monkeypatch.setattr(torch.version, "git_version", "another")
    with caplog.at_level(logging.INFO, "firesteel"):
        assert counts() == (2, 0)
    assert f"and is '{torch.__version__} another'" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
)
@pytest.mark.parametrize("kind", [".kernel", ".object"])
def test_damaged_entries_are_replaced(cache_folder, damage, kind):
    counts()
    for path in entries(cache_folder):
        if path.suffix == kind:
            path.write_bytes(damage(path.read_bytes()))
    assert [counts(), counts()] == [(2, 0), (0, 2)]


def test_an_entry_cannot_pass_for_another(cache_folder):
    counts()
    first, second = cache_folder.glob("*/*.kernel")
    shutil.copy(first, second)
    assert counts() == (1, 1)


def warnings_of_two_runs():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [counts(), counts()] == [(2, 0), (2, 0)]
    return [str(each.message) for each in caught if each.category is firesteel.CacheWarning]


def test_a_folder_that_anyone_may_write_to_is_refused(cache_folder):
    counts()
    cache_folder.chmod(0o777)
    (message,) = warnings_of_two_runs()
    assert "any user may write to" in message


def test_a_folder_that_cannot_be_made_warns_once(cache_folder):
    cache_folder.write_text("a file")
    (message,) = warnings_of_two_runs()
    assert "cannot be written" in message
    assert cache_folder.read_text() == "a file"


def test_a_full_disk_warns_once_and_leaves_nothing(cache_folder):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        messages = warnings_of_two_runs()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(messages) == 1
    assert entries(cache_folder) == []


def test_the_least_recently_used_are_evicted(cache_folder, monkeypatch):
    counts(size=20)
    limit = 6 * sum(file.bytes for file in _cache.store_at(None).files())
    monkeypatch.setenv("FIRESTEEL_CACHE_SIZE", str(limit))
    for size in range(21, 31):
        counts(size)
        assert counts(20)[0] == 0
        assert sum(file.bytes for file in _cache.store_at(None).files()) <= limit
    assert counts(21)[0] > 0


def test_the_command_removes_only_our_files(cache_folder, command, tmp_path):
    counts()
    first = entries(cache_folder)[0]
    (tmp_path / first.name).write_text("mine")
    (cache_folder / "0g").mkdir()
    others = [cache_folder / "notes.txt", first.with_name("notes.kernel"), cache_folder / "0g" / first.name]
    for path in others:
        path.write_text("mine")
    (
        cache_folder
        / next(name for name in ("aa", "ab", "ac", "ad", "ae") if not (cache_folder / name).exists())
    ).symlink_to(tmp_path)
    unfinished = first.with_name(first.name + ".unfinished-0123456789ab")
    unfinished.write_text("what a kill left")

    line = next(line for line in command("list").splitlines() if "kernel firesteel_" in line)
    assert all(
        word in command("info", line.split()[0])
        for word in ("target: cpu", "PyTorch build", "firesteel build")
    )
    assert "kernel: 2" in command("info")
    assert "Removed 0" in command("prune")
    assert "500M" in command("prune", "--size", "lots", status=1)
    command("clear")
    assert command("list") == ""
    assert not unfinished.exists()
    assert all(path.read_text() == "mine" for path in (*others, tmp_path / first.name))


PROCESSES = """
import os, signal, sys, time, torch, torch._dynamo, firesteel
torch.set_num_threads(1)
def f(x, k):
    return (x * k).softmax(-1).cumsum(0)
def child(sizes):
    if (pid := os.fork()) == 0:
        for size in sizes:
            x = torch.randn(4, size)
            torch.testing.assert_close(firesteel.compile(f, dynamic=False)(x, 2), f(x, 2))
        os._exit(100 + 10 * firesteel.stats()["frames_restored"] + firesteel.stats()["kernels_compiled"])
    return pid
def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
killed = child(range(5, 12))
while not os.path.isdir(os.environ["FIRESTEEL_CACHE_DIR"]):
    time.sleep(0.0001)
os.kill(killed, signal.SIGKILL)
status(killed)
print(all(status(pid) >= 100 for pid in [child([5, 6]) for _ in range(8)]), status(child([5, 6])))
"""


def test_a_kill_and_then_eight_processes_at_once(cache_folder):
    environment = os.environ | {"PYTHONWARNINGS": "error::UserWarning"}
    done = subprocess.run(
        [sys.executable, "-c", PROCESSES], capture_output=True, text=True, env=environment, check=True
    )
    assert done.stdout.split() == ["True", "120"], done.stderr


def test_a_dynamic_kernel_that_was_traced_at_other_sizes(cache_folder, device, generates_cuda):
    """The traced sizes decide how work is dealt, so code for one launch must not get another."""
    script = f"""
import sys, torch, firesteel
from firesteel import _core
if {generates_cuda and device == "cpu"}:
    library = _core.__file__.rpartition("/")[0] + "/libcuda_emulator.so"
    _core.set_cuda_libraries(library, library), _core.emulate_cuda(True)
for number, shape in enumerate(eval(sys.argv[1])):
    for function in (lambda x: x + number, lambda x: x.sum(0) + x.amax(1).sum() + number):
        torch.compiler.reset()
        x = torch.randint(9, shape, device="{device}").float()
        assert torch.compile(function, backend="firesteel", dynamic=True)(x).equal(function(x))
"""
    shapes = [(3, 5), (700, 90), (17, 3000)]
    for order in (shapes, shapes[1:] + shapes[:1]):
        subprocess.run([sys.executable, "-c", script, repr(order)], check=True)
