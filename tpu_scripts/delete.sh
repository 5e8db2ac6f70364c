#!/usr/bin/env bash
# Usage: delete.sh [--dry-run]
# Deletes the TPU and its queued resource. Runs in a bucket stay.
# shellcheck source=tpu_scripts/common.sh
source "$(dirname "$0")/common.sh"

[[ $# == 0 ]] || fail "It takes no '$1'."
state=$(resource_state)
if $dry_run || [[ $state != MISSING ]]; then
  tpus queued-resources delete "$TPU_NAME" --force --quiet
fi
