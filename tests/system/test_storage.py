import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

from burnish.system.storage import is_locked, try_lock


def test_a_lock_excludes_others_until_its_holder_is_killed(tmp_path):
    program = (
        "import sys\n"
        "from pathlib import Path\n"
        "from burnish.system.storage import try_lock\n"
        "with try_lock(Path(sys.argv[1])) as held:\n"
        "    print(held, flush=True)\n"
        "    sys.stdin.read()\n"
    )
    path = tmp_path / "locks" / "job.lock"
    command = [sys.executable, "-c", program, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "True\n"
        with try_lock(path, patience=0) as held:
            assert not held
        assert is_locked(path)
        holder.kill()
    assert not is_locked(path)
    with try_lock(path, patience=0) as held:
        assert held


def test_another_thread_waits_for_the_lock(tmp_path):
    def take():
        with try_lock(tmp_path / "lock", patience=math.inf) as held:
            return held

    with ThreadPoolExecutor(1) as pool:
        with try_lock(tmp_path / "lock", patience=math.inf):
            waiting = pool.submit(take)
            assert not wait([waiting], timeout=0.3).done
        assert waiting.result(timeout=30)


def test_locking_keeps_a_files_content_and_looking_creates_no_file(tmp_path):
    """DVC writes its process id into the lock files that we also take."""
    path = tmp_path / "lock"
    assert not is_locked(path)
    assert not path.exists()
    path.write_text("123")
    with try_lock(path):
        assert is_locked(path)
    assert not is_locked(path)
    assert path.read_text() == "123"
