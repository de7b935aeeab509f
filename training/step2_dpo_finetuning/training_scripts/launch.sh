# What all launchers share. Each step's folder has the same file, so that a copy of the folder works by itself.
#
# A launcher sources this file with no arguments. After that, the array `positional` holds the launcher's arguments up
# to the first flag, "$@" holds the rest, and any command that fails ends the launcher.
set -e

positional=()
while [[ $# -gt 0 && $1 != --* ]]; do
  positional+=("$1")
  shift
done

# Usage: plan_if_dry_run SCRIPT FLAGS...
# With DRY_RUN=1, the launcher ends here, with the script's memory plan in place of a run.
plan_if_dry_run() {
  if [[ -n $DRY_RUN ]]; then
    exec python3 "$1" --plan "${@:2}"
  fi
}

# Other nodes get only the variables in DS_ENV_FILE, so this writes one with the HF_* settings and with what
# .deepspeed_env holds. HF_TOKEN is left out, because it would show in the log: log in on each node instead.
send_hub_settings_to_nodes() {
  local variables
  variables=$(
    env | grep -v '^HF_TOKEN=' | grep '^HF_' || true
    grep -hs = ~/.deepspeed_env ./.deepspeed_env "$DS_ENV_FILE" || true
  )
  export DS_ENV_FILE=$(mktemp)
  printf %s "$variables" > "$DS_ENV_FILE"
}

# Usage: exec_with_log FOLDER/FILE COMMAND...
# The command replaces the launcher, so it gets the launcher's signals and gives the exit status. Its output is shown,
# and appended to the file.
exec_with_log() {
  mkdir -p "${1%/*}"
  if [[ -t 1 ]]; then
    export DSCHAT_LOG_FILE=$1  # the terminal then gets one short line an update, and the file gets all lines
  fi
  exec "${@:2}" > >(tee -ia "$1") 2>&1
}
