#!/usr/bin/env bash
# Usage: launch.sh [--dry-run] --config=NAME --workdir=gs://BUCKET/RUN [TRAIN_FLAG...]
# Starts or resumes `cil-jax train` on every worker, detached. A live run is left alone.
# shellcheck source=tpu_scripts/common.sh
source "$(dirname "$0")/common.sh"

require_bucket "$@"
train="cil_jax_env/bin/cil-jax train --distributed $(quoted "$@")"
job="$train >>cil_jax.log 2>&1; echo \$? >cil_jax.status"
# The job inherits the lock on descriptor 9, and holds it until it ends.
on_workers all "exec 9>cil_jax.lock
if flock -n 9; then
  rm -f cil_jax.status
  echo $(job_id "$@") >cil_jax.job
  setsid nohup sh -c $(quoted "$job")</dev/null >/dev/null 2>&1 &
else
  echo 'A run is already live on this worker.' >&2
fi"
