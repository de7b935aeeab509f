#!/usr/bin/env bash
# Step 3 on two nodes. Submit it from the checkout, on a file system that the nodes share:
#   sbatch scripts/slurm.sbatch --actor_model_name_or_path ... --critic_model_name_or_path ... [flags]
# Five minutes before its time is up, the run saves and exits; submitted again, it resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun python3 training/step3_rlhf_finetuning/main.py \
  --actor_zero_stage 3 --critic_zero_stage 3 --output_dir output/slurm --save_steps 50 --resume "$@"
