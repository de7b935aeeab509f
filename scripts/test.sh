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

export CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1
on_cpu=(pytest -q -n 2 --dist loadgroup)
ruff check .
ruff format --check --quiet .
[[ $# -eq 0 ]] || exec "${on_cpu[@]}" tests/test_{oracle,maths,layers,data_*,packed_models,rollout,python_api}.py

# mypy and the pretend card run beside the tests on CPU, and use the time in which those wait. Their output comes last.
logs=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$logs"' EXIT
mypy > "$logs/mypy" 2>&1 &
mypy_job=$!
bash scripts/on_pretend_card.sh pytest -q -m "gpu or pretend" > "$logs/card" 2>&1 &
card_job=$!

failed=()
"${on_cpu[@]}" || failed+=("the tests on CPU")
printf '\nThe tests on the pretend card:\n'
wait "$card_job" || failed+=("the tests on the pretend card")
cat "$logs/card"
printf '\nmypy:\n'
wait "$mypy_job" || failed+=(mypy)
cat "$logs/mypy"
if [[ ${#failed[@]} -gt 0 ]]; then
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
