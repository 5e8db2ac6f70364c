#!/usr/bin/env bash
# Usage: create.sh [--dry-run] [GCLOUD_FLAG...]
# Queues a spot TPU, and waits until it is active.
# shellcheck source=tpu_scripts/common.sh
source "$(dirname "$0")/common.sh"

type=${TPU_TYPE:-v5litepod-16}
case $type in
  v4-*) runtime=tpu-ubuntu2204-base ;;
  v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
  v5p-*) runtime=v2-alpha-tpuv5 ;;
  v6e-*) runtime=v2-alpha-tpuv6e ;;
  *) runtime= ;;
esac
runtime=${RUNTIME:-$runtime}
[[ -n $runtime ]] || fail "No runtime is known for TPU_TYPE='$type'. Set RUNTIME."

state=$(resource_state)
if [[ $state == MISSING ]]; then
  tpus queued-resources create "$TPU_NAME" "--node-id=$TPU_NAME" "--accelerator-type=$type" \
    "--runtime-version=$runtime" --spot "$@"
fi
until $dry_run || [[ $state == ACTIVE ]]; do
  sleep "${POLL_SECONDS:-60}"
  state=$(resource_state) || continue
  case $state in
    FAILED | SUSPEND* | MISSING) fail "'$TPU_NAME' is $state. Run delete.sh, then try again." 1 ;;
    *) echo "'$TPU_NAME' is $state" >&2 ;;
  esac
done
