#!/usr/bin/env bash
# Usage: run.sh [--dry-run] --config=NAME --workdir=gs://BUCKET/RUN [TRAIN_FLAG...]
# Sees a run to its end, re-creating the TPU after each pre-emption, up to RETRIES times.
# It gives up if setting up a live TPU fails three times in a row.
# Then it deletes the TPU, unless KEEP_TPU is set.
# shellcheck source=tpu_scripts/common.sh
source "$(dirname "$0")/common.sh"

require_bucket "$@"
# Another run's status says nothing of this one, which is launched once that has ended.
read_status="grep -qx $(job_id "$@") cil_jax.job && cat cil_jax.status || echo 75"

# Waits for the run, and prints its exit status; 75 if the TPU was taken away.
outcome() {
  local state statuses silences=0
  while ((silences < 10)); do
    sleep "${POLL_SECONDS:-60}"
    silences=$((silences + 1))
    state=$(resource_state) || continue
    [[ $state == ACTIVE ]] || break
    statuses=$(on_workers all "flock -n cil_jax.lock sh -c '$read_status' || echo live") ||
      continue
    silences=0
    # A worker that stops makes the others fail, so its own reason comes first: wrong input, then
    # SIGTERM or SIGKILL.
    if grep -m 1 -x 2 <<<"$statuses"; then return; fi
    if ! grep -qxE '75|137' <<<"$statuses" && grep -m 1 -x 1 <<<"$statuses"; then return; fi
    if ! grep -qx live <<<"$statuses"; then
      grep -qvx 0 <<<"$statuses" && break
      echo 0
      return
    fi
  done
  echo 75
}

attempt() {
  local state
  state=$(resource_state) || return 75
  case $state in
    SUSPEND* | FAILED) script delete.sh || return 75 ;;
  esac
  script create.sh || return $(($? == 2 ? 2 : 75))
  if ! { script setup.sh && script launch.sh "$@"; }; then
    # A new TPU may not answer at once. One that goes on failing is billed, and won't mend itself.
    state=$(resource_state) && [[ $state == ACTIVE ]] && ((++failures >= 3)) && return 1
    return 75
  fi
  failures=0
  $dry_run || return "$(outcome)"
}

failures=0
for ((tries = 0; ; tries++)); do
  attempt "$@" && status=0 || status=$?
  ((status == 75 && tries < ${RETRIES:-20})) || break
  echo "The run was interrupted. Retry $((tries + 1)) of ${RETRIES:-20}." >&2
  sleep "${POLL_SECONDS:-60}"
done
$dry_run || on_workers all 'tail -n 20 cil_jax.log' || true
[[ -n ${KEEP_TPU:-} ]] || script delete.sh
((status == 0)) || fail "The run ended with status $status. The same command resumes it." "$status"
