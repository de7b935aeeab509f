#!/usr/bin/env bash
# Runs ruff, mypy and pytest. Arguments go to pytest alone: `-m gpu` checks every CUDA path on a card.
set -eo pipefail
if [[ " $* " == *" -m gpu "* ]]; then  # a machine with a card often has no network, so this installs nothing
  cd "$(dirname "$0")/.."
  PATH=$PWD/.venv/bin:$PATH exec python3 -m pytest "$@"
fi
EXTRAS=test
source "$(dirname "$0")/venv.sh"
[[ $# -eq 0 ]] || exec pytest "$@"

ruff check .
ruff format --check --quiet .
mypy
CUDA_VISIBLE_DEVICES= pytest -q -n 2 --dist loadgroup
exec bash scripts/on_pretend_card.sh pytest -q -n 2 --dist loadgroup -m "gpu or pretend"
