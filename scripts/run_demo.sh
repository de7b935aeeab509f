#!/usr/bin/env bash
# Teaches distilgpt2 to write positive text, in output/demo. Any of step 3's flags may follow.
set -eo pipefail
EXTRAS=
source "$(dirname "$0")/venv.sh"
exec dschat demo "$@"
