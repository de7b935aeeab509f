#!/usr/bin/env bash
# Times dschat beside its peers, with the Python on PATH. The table goes to stdout, and the runs' logs to stderr.
# TRL is installed beside the environment, not into it: it is no requirement of ours.
set -e
cd "$(dirname "$0")/.."
[[ -d build/peers/trl ]] || python3 -m pip install --quiet --no-deps --target build/peers trl==1.12.0 ||
  echo "TRL could not be installed, so it is not measured." >&2
PYTHONPATH=build/peers${PYTHONPATH:+:$PYTHONPATH} exec python3 scripts/benchmark/run.py "$@"
