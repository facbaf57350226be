"""What the benchmarks share."""

import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch

from backtrail.base.machine import usable_cores
from backtrail.nn.device import CPU, has_native_bf16

HERE = Path(__file__).parent
BF16 = has_native_bf16(CPU)


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = found[1] if found else platform.processor()
    return f"{name}, {usable_cores()} cores, {'with' if BF16 else 'no'} native bf16, torch {torch.__version__}"


def in_own_process(script, *arguments):
    """The JSON that a script prints last. A process each keeps one contender's heap and threads from the next."""
    done = subprocess.run([sys.executable, HERE / script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} {' '.join(map(str, arguments))} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def verdict(met):
    return "met" if met else "MISSED"
