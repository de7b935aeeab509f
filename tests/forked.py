"""Runs a script in a process of its own that has the libraries imported already, which saves most of its start-up.

It is for tests of ranks and of how a process ends. Where the imports are the subject, use `tiny.shell`.
Nothing of dschat is imported ahead, so the script loads that as it always does.
"""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = ["torch", "transformers.models.gpt_neox.modeling_gpt_neox", "peft", "datasets", "deepspeed"]
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(LIBRARIES)


def _as_python(argv, cwd, environment, stdout, stderr):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate((stdout, stderr), 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    named = environment.get("PYTHONPATH", "").split(os.pathsep)
    installed = [entry for entry in sys.path if Path(ROOT, entry) not in (ROOT, ROOT / "tests", ROOT / "scripts")]
    is_module = argv[0] == "-m"
    sys.argv = argv[is_module:]
    sys.path[:] = [str(cwd if is_module else Path(argv[0]).resolve().parent), *filter(None, named), *installed]
    if is_module:
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(argv[0], run_name="__main__")


class Script:
    """`argv` is what would follow `python`: a file, or -m and a module, and then the arguments."""

    def __init__(self, folder, argv, cwd, environment):
        self._files = [Path(folder, name) for name in ("stdout", "stderr")]
        for file in self._files:
            file.touch()
        self._process = _server.Process(target=_as_python, args=(list(map(str, argv)), cwd, environment, *self._files))
        self._process.start()

    @property
    def stdout(self):
        return self._files[0].read_text()

    @property
    def stderr(self):
        return self._files[1].read_text()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=300):
        self._process.join(timeout)
        assert self.poll() is not None, f"It has not ended after {timeout} s.\n{self.stderr[-3000:]}"
        return self.poll()

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        """With the processes that it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
