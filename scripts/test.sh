#!/usr/bin/env bash
# Sets up .venv if it must, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Compiling every installed module takes two minutes. Python compiles and keeps the few in use.
unset PYTHONDONTWRITEBYTECODE
scripts/setup.sh --no-compile
export PATH="$PWD/.venv/bin:$PATH"

ruff check
ruff format --check
lint-imports
mypy & # Its first run takes a minute of one core.
# One thread for each worker: more would only fight over the cores.
OMP_NUM_THREADS=1 pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"
wait $! || { echo "error: mypy failed. Its messages are above." >&2; exit 1; }
