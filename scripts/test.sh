#!/usr/bin/env bash
# Runs ruff, mypy and all the tests; --quick runs ruff and the quickest tests. Other arguments go to pytest alone.
set -eo pipefail
if [[ " $* " == *" -m gpu "* ]]; then  # a machine with a card often has no network, so this installs nothing
  cd "$(dirname "$0")/.."
  PATH=$PWD/.venv/bin:$PATH exec python3 -m pytest "$@"
fi
EXTRAS=test
source "$(dirname "$0")/venv.sh"
[[ $# -eq 0 || $* == --quick ]] || exec pytest "$@"

export CUDA_VISIBLE_DEVICES=
pytest=(pytest -q -n 2 --dist loadgroup)
ruff check .
ruff format --check --quiet .
[[ $# -eq 0 ]] || exec "${pytest[@]}" tests/test_{oracle,maths,layers,data_*,packed_models,rollout,python_api}.py
mypy
"${pytest[@]}"
exec bash scripts/on_pretend_card.sh "${pytest[@]}" -m "gpu or pretend"
