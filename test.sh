#!/usr/bin/env bash
# Installs Backtrail and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
# pip would compile on one core. Some packages ship files for newer Pythons, which do not compile and are never used.
.venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib || true
.venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
