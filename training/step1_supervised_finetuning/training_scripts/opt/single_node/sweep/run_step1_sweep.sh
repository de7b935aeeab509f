#!/usr/bin/env bash
# Runs run_single.sh with each setting in turn. Run it from training/step1_supervised_finetuning; flags go to every run.
# A run that fails does not stop the others, but the sweep then exits with its status.
trap 'exit 130' INT
single=$(dirname "$0")/run_single.sh
status=0
for stage in 2 3; do
  for offload in true false; do
    for lora in true false; do
      bash "$single" $stage $offload $lora "z${stage}_offload_${offload}_lora_$lora" "$@" || status=$?
    done
  done
done
exit $status
