#!/usr/bin/env bash
# Usage: sweep.sh [--dry-run] gs://BUCKET/SWEEP [TRAIN_FLAG...]
# Runs each of CONFIGS with each of SEEDS on one TPU, in turn, and deletes it at the end.
# Run it again to finish what failed; finished runs only print their results.
# shellcheck source=tpu_scripts/common.sh
source "$(dirname "$0")/common.sh"

[[ ${1:-} == gs://?* ]] || fail "'${1:-}' is not a gs:// folder. Give one first, for the runs."
root=${1%/}
shift
read -ra configs <<<"${CONFIGS:-fusion_r18 podnet_r18 bic_r18 icarl_r18}"
read -ra seeds <<<"${SEEDS:-0 1 2}"
failed=
for seed in "${seeds[@]}"; do
  for config in "${configs[@]}"; do
    name=${config##*/}
    workdir=$root/${name//[:.]/_}_seed$seed
    KEEP_TPU=1 script run.sh "--config=$config" "--config.seed=$seed" "--workdir=$workdir" "$@" ||
      failed+=" $workdir"
  done
done
[[ -n ${KEEP_TPU:-} ]] || script delete.sh
[[ -z $failed ]] || fail "These runs did not finish:$failed" 1
echo "Make the table with: cil-jax report RUN... --out=report, on the runs in $root"
