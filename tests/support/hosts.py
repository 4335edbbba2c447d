"""Several hosts on one Linux machine, joined by a switch with slowed links. Making them takes root and iproute2.

Each has its own network, name and shared memory, and sees its own files at `Hosts.folder`.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

NETWORK = "10.77.0"
SWITCH = f"{NETWORK}.254"
#: mpiexec takes it for ssh.
LOGIN = """#!/bin/sh
[ "$1" = -x ] && shift
number=${{1##*.}}; shift
exec ip netns exec {prefix}$number unshare --uts --ipc --mount sh -c "hostname host$number &&
  mount -t tmpfs none /dev/shm && mount --bind {top}/host$number {top}/here && cd {top}/here && exec $*"
"""


def can_make_hosts():
    probe = ["unshare", "--net", "--mount", "true"]
    tools = all(map(shutil.which, ("ip", "tc", "unshare")))
    return tools and not subprocess.run(probe, capture_output=True, check=False).returncode


def _run(line):
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


class Hosts(ExitStack):
    def __init__(self, top, count, megabits):
        super().__init__()
        self.top, self.folder, self._prefix = Path(top), Path(top, "here"), f"benday-{os.getpid()}-"
        self.numbers, self._megabits = range(1, count + 1), megabits

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(super().__enter__())
            switch = self._add("switch")
            for line in ("link add hub type bridge", f"addr add {SWITCH}/24 dev hub", "link set hub up"):
                _run(f"ip -n {switch} {line}")
            for number in self.numbers:
                self._add_host(number, switch)
            self.slow_to(self._megabits)
            self.folder.mkdir()
            (self.top / "login").write_text(LOGIN.format(prefix=self._prefix, top=shlex.quote(str(self.top))))
            (self.top / "login").chmod(0o700)
            undo.pop_all()
        return self

    def _add(self, name):
        _run(f"ip netns add {(space := f'{self._prefix}{name}')}")
        self.callback(_run, f"ip netns delete {space}")
        self.callback(self.kill, name)
        _run(f"ip -n {space} link set lo up")
        return space

    def _add_host(self, number, switch):
        host, port = self._add(number), f"port{number}"
        _run(f"ip -n {switch} link add {port} type veth peer name eth0 netns {host}")
        _run(f"ip -n {switch} link set {port} master hub up")
        _run(f"ip -n {host} addr add {NETWORK}.{number}/24 dev eth0")
        _run(f"ip -n {host} link set eth0 up")
        self.files_of(number).mkdir()

    def slow_to(self, megabits):
        """In each direction."""
        for number in self.numbers:
            for name, device in ((number, "eth0"), ("switch", f"port{number}")):
                limit = f"tbf rate {megabits}mbit burst 128kb latency 200ms"
                _run(f"tc -n {self._prefix}{name} qdisc replace dev {device} root {limit}")

    def files_of(self, number):
        return self.top / f"host{number}"

    def kill(self, name, only=""):
        """The processes on that host, or those whose command begins so."""
        for process in map(int, _run(f"ip netns pids {self._prefix}{name}").split()):
            with suppress(OSError):
                if Path(f"/proc/{process}/cmdline").read_text().replace("\0", " ").startswith(only):
                    os.kill(process, signal.SIGKILL)

    def start(self, ranks, *arguments):
        """Python with these arguments, as a rank on each of the first hosts."""
        addresses = ",".join(f"{NETWORK}.{number}" for number in self.numbers[:ranks])
        line = ["ip", "netns", "exec", f"{self._prefix}switch", Path(sys.executable).with_name("mpiexec")]
        line += ["-launcher", "ssh", "-launcher-exec", self.top / "login", "-localhost", SWITCH, "-hosts", addresses]
        line += ["-wdir", self.folder, "-n", ranks, sys.executable, *arguments]
        own = {"BENDAY_CACHE_DIR": str(self.folder / "cache"), "FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self"}
        own["CC"] = "cc -O0"  # each host builds its own runtime, for models too small to gain from a fast one
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, line)), env=os.environ | own, text=True, **pipes)

    def run(self, ranks, *arguments, seconds=240):
        job = self.start(ranks, *arguments)
        output, errors = job.communicate(timeout=seconds)
        return subprocess.CompletedProcess(job.args, job.returncode, output, errors)
