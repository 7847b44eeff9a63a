"""What a job in the default sandbox can and cannot do, on files, sockets and processes that the tests set up."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import dspy
import pytest

from aupair_domains.code import CodeRepair, Job, Limits, LocalSandbox, Result
from aupair_dspy.errors import DataError, OutageError

pytestmark = pytest.mark.linux

IMPORTS = "import os, shutil, signal, socket, subprocess, sys, threading, time\n"
EXAMPLE = dspy.Example(tests=["assert f() == 1"])
ANSWER = dspy.Prediction(code="def f(): return 1")


def run(source, *, isolate=True, **limits):
    return LocalSandbox(isolate=isolate).run(Job(("python", "-c", IMPORTS + source), limits=Limits(**limits)))


def refused(source):
    result = run(f"try:\n    {source}\nexcept OSError:\n    print('refused')")
    return result.stdout == b"refused\n"


def parent(source, **options):
    """Start another process that uses the sandbox."""
    start = IMPORTS + "from aupair_domains.code import Job, LocalSandbox\n"
    return subprocess.Popen([sys.executable, "-c", start + source], stdout=subprocess.PIPE, text=True, **options)


def processes(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if mark.encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def daemon(mark):
    """Source that starts a process which asks for a session of its own."""
    return f"subprocess.Popen(['sh', '-c', 'sleep 60; true', '{mark}'], start_new_session=True)\n"


def test_any_command_runs_with_its_files_and_input():
    job = Job(("sh", "-c", "cat a/b.txt -; echo oops >&2; exit 3"), {"a/b.txt": b"file "}, b"input")
    assert LocalSandbox().run(job) == Result(3, b"file input", b"oops\n")
    assert LocalSandbox().run(Job(("python", "a.py"), {"a.py": b"import pytest; print(1)"})).stdout == b"1\n"
    with pytest.raises(DataError, match="outside the scratch folder"):
        LocalSandbox().run(Job(("true",), {"../a": b""}))


def test_the_scratch_folder_is_usable_and_fresh_each_time():
    result = run(
        "import pathlib, sqlite3, tempfile\n"
        "pathlib.Path('a').touch(); os.chmod('a', 0o640); os.utime('a', (5, 7)); os.mkdir('d')\n"
        "shutil.copy2('a', 'd/b')\n"
        "os.rename('d/b', 'c'); tempfile.TemporaryFile(); sqlite3.connect('db').execute('create table t(a)')\n"
        "print(oct(os.stat('c').st_mode), os.stat('c').st_mtime); os.mkdir('d/e'); os.chmod('d', 0)\n"
        "for _ in range(1100): os.mkdir('x'); os.chdir('x')"
    )
    assert result.stdout == b"0o100640 7.0\n", result.stderr
    assert run("print(os.listdir())").stdout == b"[]\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "open(FILE).read()",
        "os.listdir(FOLDER)",
        "open(FILE, 'a')",
        "open(FOLDER + '/new', 'w')",
        "os.remove(FILE)",
        "os.rename(FILE, 'mine')",
        "os.link(FILE, 'mine')",
        "os.symlink(FILE, 'mine'); open('mine')",
        "os.truncate(FILE, 0)",
        "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(FILE, 0o777)",
        "os.symlink(FILE, 'mine'); os.chmod('mine', 0o777)",
        "os.chmod('secret', 0o777, dir_fd=os.open(FOLDER, os.O_PATH))",
        "os.utime(FILE, (0, 0))",
        "os.chown(FILE, os.getuid(), -1)",
        "os.setxattr(FILE, 'user.a', b'')",
    ],
)
def test_outside_files_are_out_of_reach(tmp_path, attempt):
    file = tmp_path / "secret"
    file.write_text("secret")
    before = file.stat()
    assert refused(f"FILE, FOLDER = {str(file)!r}, {str(tmp_path)!r}; {attempt}")
    assert file.stat() == before
    assert list(tmp_path.iterdir()) == [file]


def test_an_editable_project_is_unreadable():
    assert refused(f"open({__file__!r})")
    path = run("print(*sys.path, sep='\\n')").stdout.decode().splitlines()
    assert str(Path(__file__).parents[2]) not in path


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"])
@pytest.mark.parametrize("family", ["internet", "unix", "abstract"])
def test_no_socket_is_reached(tmp_path, monkeypatch, family, kind):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_INET if family == "internet" else socket.AF_UNIX, kind) as server:
        server.bind({"internet": ("127.0.0.1", 0), "unix": "s", "abstract": f"\0{uuid.uuid4()}"}[family])
        if kind == socket.SOCK_STREAM:
            server.listen()
        address = f"/proc/{os.getpid()}/cwd/s" if family == "unix" else server.getsockname()
        reach = f"s = socket.socket({server.family:d}, {kind:d}); s.connect({address!r}); s.send(b'a')"
        assert refused(reach)
        if family != "internet":
            assert refused(f"a, b = socket.socketpair(type={kind:d}); a.sendto(b'a', {address!r})")
        assert not select.select([server], [], [], 0)[0]
        run(reach, isolate=False)
        assert select.select([server], [], [], 0)[0]


def test_the_parents_environment_and_descriptors_stay_outside():
    job = (
        "import os\nprint(os.environ, [n for n in range(3, 256) if os.path.exists(f'/proc/self/fd/{n}')])\n"
        "open('/proc/%d/environ' % int(input()))"
    )
    source = f"print(LocalSandbox().run(Job(('python', '-c', {job!r}), stdin=b'%d' % os.getpid())))"
    with parent(source, env=os.environ | {"MY_KEY": "hunter2"}) as process:
        output = process.stdout.read()
    assert "PYTHONHASHSEED" in output and "}) []" in output and "PermissionError" in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    "attempt",
    [
        "os.kill(PID, signal.SIGTERM)",
        "os.killpg(PID, signal.SIGTERM)",
        "signal.pidfd_send_signal(os.pidfd_open(PID), signal.SIGTERM)",
        "import fcntl; fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, PID)",
        "import resource; resource.prlimit(PID, resource.RLIMIT_CPU, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "open(f'/proc/{PID}/mem', 'rb')",
    ],
)
def test_other_processes_are_out_of_reach(attempt):
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as other:
        try:
            assert refused(f"PID = {other.pid}; {attempt}")
            assert other.poll() is None
        finally:
            other.kill()


def test_a_job_may_signal_its_own_children():
    assert run("p = subprocess.Popen(['sleep', '60']); p.terminate(); print(p.wait())").stdout == b"-15\n"


@pytest.mark.parametrize(
    ("source", "limits", "exceeded"),
    [
        ("while True: pass", {"seconds": 0.2}, "time"),
        ("time.sleep(60)", {"seconds": 0.2}, "time"),
        ("signal.raise_signal(signal.SIGSTOP)", {"seconds": 0.2}, "time"),
        ("if os.fork(): os.wait()\nwhile True: pass", {"seconds": 0.2}, "time"),
        ("os.fork(); os.fork(); x = b'a' * (60 << 20); time.sleep(60)", {"memory_mb": 150}, "memory"),
        ("while True: print('a' * 999)", {"file_mb": 1}, "output"),
        ("for n in range(40): open(str(n), 'wb').write(bytes(1 << 19))\ntime.sleep(60)", {"disk_mb": 8}, "disk"),
        ("for n in range(900): open(str(n), 'w')\ntime.sleep(60)", {"disk_mb": 8}, "disk"),
        ("f = open('a', 'wb'); os.remove('a'); f.write(bytes(9 << 20)); time.sleep(60)", {"disk_mb": 8}, "disk"),
    ],
)
def test_limits_stop_a_job(source, limits, exceeded):
    assert run(source, **limits).exceeded == exceeded


def test_memory_and_file_size_are_capped_at_once():
    assert b"MemoryError" in run("bytearray(300 << 20)", memory_mb=200).stderr
    assert b"File too large" in run("with open('a', 'wb') as f: f.write(bytes(2 << 20))", file_mb=1).stderr


@pytest.mark.parametrize(
    "start", ["os.fork() or time.sleep(60)", "threading.Thread(target=time.sleep, args=[60], daemon=True).start()"]
)
def test_processes_and_threads_are_capped(start):
    source = f"try:\n    for n in range(40): {start}\nfinally:\n    print(n)"
    assert run(source, processes=8, threads=8).stdout == b"7\n"


def test_processes_that_all_fork_are_capped():
    result = run(
        "for _ in range(8):\n    try: os.fork()\n    except OSError: pass\nos.write(1, b'.'); time.sleep(0.5)",
        processes=8,
    )
    assert 1 < len(result.stdout) <= 16  # Forks that are under way at the same moment can overshoot.


def test_processes_that_have_ended_do_not_count():
    assert run("for _ in range(20): subprocess.run('true')", processes=3).status == 0


def test_waiting_for_a_core_is_not_charged():
    core = min(os.sched_getaffinity(0))
    job = "import time\nwhile time.process_time() < 0.3: pass"
    source = (
        f"from aupair_domains.code import Limits\nLocalSandbox().run(Job(('true',)))\nprint(flush=True); input()\n"
        "start = time.monotonic()\n"
        f"result = LocalSandbox().run(Job(('python', '-c', {job!r}), limits=Limits(seconds=0.5)))\n"
        "print(result.status, result.exceeded, time.monotonic() - start > 0.5)"
    )
    pin = f"os.sched_setaffinity(0, [{core}])\n"
    with parent(pin + source, stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        hog = [sys.executable, "-c", f"import os\n{pin}while True: pass"]
        hogs = [subprocess.Popen(hog, start_new_session=True) for _ in range(3)]
        try:
            assert process.communicate("\n")[0] == "0 None True\n"
        finally:
            for one in hogs:
                one.kill()
                one.wait()


def test_nothing_outlives_a_job():
    mark = str(uuid.uuid4())
    assert run(f"if not os.fork():\n    os.setsid(); {daemon(mark)}else:\n    os.wait()").status == 0
    assert not processes(mark)


def test_nothing_outlives_a_killed_parent(tmp_path):
    mark = str(uuid.uuid4())
    job = IMPORTS + daemon(mark) + "time.sleep(60)"
    with parent(
        f"LocalSandbox().run(Job(('python', '-c', {job!r})))", env=os.environ | {"TMPDIR": tmp_path}
    ) as process:
        assert eventually(lambda: processes(mark))
        process.kill()
    assert eventually(lambda: not processes(mark) and not list(tmp_path.iterdir()))


def test_a_killed_server_is_an_outage_that_passes():
    def parent_of(pid):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])

    mark = str(uuid.uuid4())
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run, daemon(mark) + "time.sleep(60)")
        assert eventually(lambda: processes(mark))
        server = parent_of(os.getsid(processes(mark)[0]))
        assert parent_of(server) == os.getpid()
        os.kill(server, signal.SIGKILL)
        with pytest.raises(OutageError):
            future.result()
    assert eventually(lambda: not processes(mark))
    assert run("print(1)").stdout == b"1\n"


def test_forks_get_their_own_pool_and_nothing_leaks(tmp_path):
    source = """
def echo(word):
    return all(LocalSandbox().run(Job(("cat",), stdin=word)).stdout == word for _ in range(20))
echo(b"")
before = os.listdir("/proc/self/fd")
if not os.fork():
    os._exit(0 if echo(b"child") else 1)
print(echo(b"parent"), os.wait()[1], echo(b"after"), before == os.listdir("/proc/self/fd"))
"""
    with parent(source, env=os.environ | {"TMPDIR": tmp_path}) as process:
        assert process.stdout.read() == "True 0 True True\n"
    assert eventually(lambda: not list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        ("landlock_create_ruleset", "errno.ENOSYS", "cannot isolate"),
        ("landlock_restrict_self", 0, "can still read files"),
    ],
    ids=["absent", "pretends"],
)
def test_a_kernel_that_does_not_isolate_is_refused_unless_the_user_opts_out(call, error, reason):
    source = f"""
import errno, seccompy
kernel = seccompy.Filter()
kernel.errno({call!r}, {error})
kernel.load()
try:
    LocalSandbox().run(Job(("true",)))
except Exception as error:
    print(type(error).__name__, error)
os.environ["AUPAIR_SANDBOX"] = "off"
print(LocalSandbox().run(Job(("echo", "ran"))).stdout)
"""
    with parent(source) as process:
        refusal, opted_out = process.stdout.read().splitlines()
    assert all(words in refusal for words in ("SetupError", reason, "WSL2", "isolate=False"))
    assert opted_out == r"b'ran\n'"


class PlainProcesses:
    """The least that a user's own sandbox has to do."""

    def __init__(self, folder, python=sys.executable):
        self.folder, self.python, self.jobs = folder, python, []

    def run(self, job):
        self.jobs.append(job)
        for name, content in job.files.items():
            (self.folder / name).write_bytes(content)
        done = subprocess.run([self.python, *job.command[1:]], cwd=self.folder, input=job.stdin, capture_output=True)
        return Result(done.returncode, done.stdout, done.stderr)


def test_another_sandbox_serves_and_never_sees_expected_output(tmp_path):
    sandbox = PlainProcesses(tmp_path)
    example = dspy.Example(tests=[*EXAMPLE.tests, {"input": "", "output": "xyzzy"}])
    assert CodeRepair(sandbox=sandbox).score(example, ANSWER).score == 0.5
    assert len(sandbox.jobs) == 2
    assert "xyzzy" not in repr(sandbox.jobs)


def test_a_sandbox_that_cannot_start_python_gives_no_score(tmp_path):
    with pytest.raises(OutageError):
        CodeRepair(sandbox=PlainProcesses(tmp_path, "false")).score(EXAMPLE, ANSWER)


@pytest.mark.parametrize(
    "body",
    [
        "with mp.Pool() as pool: return sum(pool.map(square, [1, 2, 3]))",
        "with mp.get_context('spawn').Pool(2) as pool: return sum(pool.map(square, [1, 2, 3]))",
        "with ProcessPoolExecutor(2) as pool: return sum(pool.map(square, [1, 2, 3]))",
        "queue = mp.Queue(); mp.Process(target=queue.put, args=[14]).start(); return queue.get()",
        "count = mp.Value('i'); workers = [mp.Process(target=add, args=[count]) for _ in range(2)]\n"
        "    [one.start() for one in workers]; [one.join() for one in workers]; return count.value / 1000",
    ],
)
def test_multiprocessing_works(body):
    code = (
        "import multiprocessing as mp\nfrom concurrent.futures import ProcessPoolExecutor\n"
        "def square(x): return x * x\n"
        "def add(count):\n    for _ in range(7000):\n        with count.get_lock(): count.value += 1\n"
        f"def f():\n    {body}\nif __name__ == '__main__': print(int(f()))"
    )
    example = dspy.Example(tests=["assert f() == 14", {"input": "", "output": "14"}])
    verdict = CodeRepair().score(example, dspy.Prediction(code=code))
    assert verdict.score == 1, verdict.feedback


def test_the_machines_shared_memory_stays_out_of_reach():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        assert refused(f"open({file.name!r})")
        assert refused(f"open({file.name + '.new'!r}, 'w')")


def test_what_a_job_may_also_read_is_neither_writable_nor_left_to_the_next(tmp_path):
    (file := tmp_path / "file").write_text("text")
    job = Job(("sh", "-c", 'cat "$0"; echo more >> "$0"', str(file)), readable=(str(tmp_path),))
    assert LocalSandbox().run(job).stdout == file.read_bytes() == b"text"
    assert refused(f"open({str(file)!r})")


@pytest.mark.parametrize("start", ["os.close(0)", "held = [os.dup(1) for _ in range(300)]"])
def test_a_job_has_three_descriptors_whatever_the_parent_has(start):
    job = "import os; print([n for n in range(999) if os.path.exists(f'/proc/self/fd/{n}')], input())"
    with parent(f"{start}\nprint(LocalSandbox().run(Job(('python', '-c', {job!r}), stdin=b'a')).stdout)") as process:
        assert process.stdout.read() == "b'[0, 1, 2] a\\n'\n"
