#!/usr/bin/env bash
# Sets up .venv if it must, then trains. Arguments are config overrides: key=value.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
"$root/scripts/setup.sh"
exec "$root/.venv/bin/dsv" train "$@"
