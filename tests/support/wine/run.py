"""Runs a Windows Python under Wine, with this machine's zig as its compiler: python run.py PYTHON.EXE ARGUMENTS"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CROSS = ["-target", "x86_64-windows-gnu"]


def inside(path):
    return f"Z:{Path(path).resolve()}".replace("/", "\\")


def outside(word):
    drives = Path(os.environ.get("WINEPREFIX") or Path.home() / ".wine", "dosdevices")
    found = re.fullmatch(r"([A-Za-z]:)\\(.*)", word)
    return str(drives / found[1].lower() / found[2].replace("\\", "/")) if found else word


def answer(request):
    line = [sys.executable, "-m", "ziglang", *map(outside, json.loads(request.read_text())), *CROSS]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    request.write_text(json.dumps([done.returncode, done.stdout, done.stderr]))
    request.rename(request.with_suffix(".answered"))


def main(python, *arguments):
    if not (library := Path(python).with_name("bcryptprimitives.dll")).exists():
        line = ["cc", "-O2", "-s", "-march=native", "-shared", HERE / "random.c", "-ladvapi32", "-o", library, *CROSS]
        subprocess.run([sys.executable, "-m", "ziglang", *line], check=True)
    with tempfile.TemporaryDirectory() as spool:
        settings = {name: each for name, each in os.environ.items() if not name.startswith(("OPENBLAS_", "PYTHON"))}
        settings |= {"CC": f'"{inside(python)}" "{inside(HERE / "zig.py")}" cc', "BENDAY_TEST_SPOOL": inside(spool)}
        settings |= {"PYTHONPATH": inside(HERE.parents[2] / "src"), "WINEDEBUG": "-all"}
        settings["WINEDLLOVERRIDES"] = "ucrtbase=n,b;winedbg.exe=d"  # NumPy needs more than Wine's own C library has
        process = subprocess.Popen(["wine", python, *arguments], env=settings)
        while process.poll() is None:
            for request in Path(spool).glob("*.asked"):
                answer(request)
            time.sleep(0.02)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
