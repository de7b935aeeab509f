# Sourced by the other scripts: makes .venv in the checkout if it is missing or stale, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
wanted=$(cat requirements.txt constraints.txt pyproject.toml setup.py <(pwd) | cksum)
if [[ $(cat ".venv/installed-$EXTRAS" 2>/dev/null) != "$wanted" ]]; then
  for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python} ""; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  [[ -n $python ]] || { echo "dschat needs Python 3.11 or later. Name one with PYTHON=/path/to/python." >&2; exit 2; }
  echo "Installing into .venv; the first time takes a few minutes." >&2
  "$python" -m venv .venv
  .venv/bin/python -m pip install --quiet --no-compile "$(grep '^torch==' constraints.txt)"
  .venv/bin/python -m pip install --quiet --no-compile -c constraints.txt -e ".${EXTRAS:+[$EXTRAS]}"
  echo "$wanted" > ".venv/installed-$EXTRAS"
fi
unset PYTHONDONTWRITEBYTECODE  # only what is imported gets compiled, and that should happen once
export PATH=$PWD/.venv/bin:$PATH
