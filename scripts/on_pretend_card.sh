#!/usr/bin/env bash
# Runs a command, and every Python that it starts, on the pretend card: CUDA's branches on a CPU. See docs/testing.md.
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root/tests/pretend_card/site:$root/tests:$root${PYTHONPATH:+:$PYTHONPATH}
CUDA_VISIBLE_DEVICES= exec "$@"
