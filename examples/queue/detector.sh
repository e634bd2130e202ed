#!/bin/sh
#SBATCH --job-name=detector
#SBATCH --array=0-7%4
#SBATCH --ntasks=2
#SBATCH --time=10:00
#SBATCH --output=detector-%A_%a.txt
# Eight independent estimates of a crystal's efficiency, each on two ranks.
srun builtin:detector --seed "$CMDE_TASK_SEED"
