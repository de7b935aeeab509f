#!/usr/bin/env bash
# Runs run_single.sh with each setting in turn. Run it from training/step3_rlhf_finetuning; flags go to every run.
# A run that fails does not stop the others, but the sweep then exits with its status.
trap 'exit 130' INT
single=$(dirname "$0")/run_single.sh
status=0
models=(AdamG012/chat-opt-1.3b-sft-deepspeed AdamG012/chat-opt-350m-reward-deepspeed)
for stage in 2 3; do
  for hybrid in true false; do
    for offload in true false; do
      for lora in true false; do
        name=z${stage}_he_${hybrid}_offload_${offload}_lora_$lora
        bash "$single" "${models[@]}" $stage $stage $hybrid $offload $lora false "$name" "$@" || status=$?
      done
    done
  done
done
for hybrid in true false; do
  name=z3_he_${hybrid}_offload_false_lora_true_mpl_true
  bash "$single" "${models[@]}" 3 3 $hybrid false true true "$name" "$@" || status=$?
done
exit $status
