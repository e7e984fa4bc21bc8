#!/usr/bin/env bash
# Makes .venv and installs the project into it. Does nothing while pyproject.toml is unchanged.
# Arguments go to pip install.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

stamp=.venv/installed-pyproject.toml
if cmp -s pyproject.toml "$stamp"; then exit 0; fi

if [ ! -x .venv/bin/pip ]; then
  python="${PYTHON:-python3}"
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "error: $python is missing or older than 3.11. Name a newer one: PYTHON=python3.12" >&2
    exit 2
  fi
  "$python" -m venv .venv
fi
echo "Installing the dependencies into .venv. The first time, this takes a few minutes." >&2
.venv/bin/python -m pip install --quiet "$@" --editable '.[dev]'
cp pyproject.toml "$stamp"
