#!/usr/bin/env bash
# Usage: setup.sh [--dry-run]
# Installs Python 3.12 and this checkout on every worker. Uncommitted changes go too.
# shellcheck source=tpu_scripts/common.sh
source "$(dirname "$0")/common.sh"

[[ $# == 0 ]] || fail "It takes no '$1'."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tar -czf "$scratch/cil_jax.tar.gz" --exclude=__pycache__ -C "$scripts/.." \
  pyproject.toml README.md LICENSE cil_jax configs
# One at a time, because gcloud refuses to copy to several unless an ssh-agent holds its key.
workers=$(on_workers all 'echo worker' | grep -c worker) || $dry_run
for ((worker = 0; worker < workers || worker == 0; worker++)); do
  tpus tpu-vm scp "$scratch/cil_jax.tar.gz" "$TPU_NAME:cil_jax.tar.gz" "--worker=$worker"
done
# The images' own Python is too old, so uv brings one.
on_workers all 'set -e
python3 -m pip install --quiet --user uv
rm -rf cil_jax_source && mkdir cil_jax_source && tar -xzf cil_jax.tar.gz -C cil_jax_source
[ -d cil_jax_env ] || python3 -m uv venv --python 3.12 cil_jax_env
python3 -m uv pip install --python cil_jax_env/bin/python --reinstall-package cil-jax "./cil_jax_source[tpu]"'
