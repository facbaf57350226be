#!/usr/bin/env bash
# Installs Backtrail and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
.venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
