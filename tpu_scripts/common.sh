# shellcheck shell=bash
# Settings and helpers that every script shares. See docs/clusters.md.
set -euo pipefail

dry_run=false
if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi

fail() {
  echo "${0##*/}: $1" >&2
  exit "${2:-2}"
}

if [[ ${1:-} == --help || ${1:-} == -h ]]; then
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" | grep -v '^shellcheck'
  exit 0
fi
# Anywhere else it would be passed on, and the script would spend money.
for word in "$@"; do
  [[ $word != --dry-run ]] || fail "--dry-run must be the first argument."
done
[[ -n ${TPU_NAME:-} && -n ${ZONE:-} ]] || fail "Set TPU_NAME and ZONE, as in TPU_NAME=cil ZONE=us-west4-a."
place=("--zone=$ZONE" ${PROJECT:+"--project=$PROJECT"})
# shellcheck disable=SC2034
scripts=$(dirname "${BASH_SOURCE[0]}")

# Prints its arguments as one line that a POSIX shell reads back as the same words.
quoted() {
  local word escaped="'\\''"
  for word in "$@"; do
    if [[ $word =~ ^[A-Za-z0-9_./:=,@-]+$ ]]; then
      printf '%s ' "$word"
    else
      printf "'%s' " "${word//\'/$escaped}"
    fi
  done
}

tpus() {
  if $dry_run; then
    quoted gcloud compute tpus "$@" "${place[@]}" >&2
    echo >&2
  else
    gcloud compute tpus "$@" "${place[@]}"
  fi
}

# on_workers all|INDEX SHELL_TEXT
on_workers() {
  tpus tpu-vm ssh "$TPU_NAME" "--worker=$1" "--command=$2"
}

# Runs another of these scripts, in the same mode.
script() {
  local name=$1
  shift
  if $dry_run; then set -- --dry-run "$@"; fi
  "$scripts/$name" "$@"
}

# The queued resource's state, or MISSING. It fails if gcloud does, so that an outage or an
# expired login is never taken for a pre-emption.
resource_state() {
  local state
  state=$(tpus queued-resources list "--filter=name~/$TPU_NAME\$" '--format=value(state.state)') ||
    return 1
  echo "${state:-MISSING}"
}

# Tells one run from another on a worker, by its arguments.
job_id() {
  quoted "$@" | cksum | cut -d ' ' -f 1
}

require_bucket() {
  [[ " $* " =~ \ --workdir[=\ ]gs:// ]] ||
    fail "Give --workdir=gs://BUCKET/RUN: workers share no disk, and lose theirs when pre-empted."
}
