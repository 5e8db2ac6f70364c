#!/usr/bin/env bash
# Usage: logs.sh [--dry-run] [WORKER]
# Follows the logs of all workers, or of one. Only the first JAX process logs progress.
# shellcheck source=tpu_scripts/common.sh
source "$(dirname "$0")/common.sh"

on_workers "${1:-all}" 'tail -n 50 -F cil_jax.log'
