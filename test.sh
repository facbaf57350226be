#!/usr/bin/env bash
# Installs Backtrail and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
unset PYTHONDONTWRITEBYTECODE  # only what the tests import is compiled, and it must be kept for their many processes
.venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
