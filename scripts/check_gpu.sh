#!/usr/bin/env bash
# Checks and times dschat on a card within nine minutes, with the Python on PATH and no network. See docs/testing.md.
#   bash scripts/check_gpu.sh [--only PART ...] [--output FOLDER] [--seconds LIMIT] [--tiny]
exec "${PYTHON:-python3}" "$(dirname "$0")/check_gpu.py" "$@"
