#!/usr/bin/env bash
# Times dschat beside its peers, with the Python on PATH. The table goes to stdout, and the runs' logs to stderr.
# TRL is installed beside the environment, not into it: it is no requirement of ours. Only the older one has PPO.
set -e
cd "$(dirname "$0")/.."
install_trl() {
  [[ -d $2/trl ]] || python3 -m pip install --quiet --no-deps --target "$2" "trl==$1" ||
    echo "TRL $1 could not be installed, so it is not measured." >&2
}
install_trl 1.12.0 build/peers
install_trl 1.20.0 build/trl
PYTHONPATH=build/peers${PYTHONPATH:+:$PYTHONPATH} exec python3 scripts/benchmark/run.py "$@"
