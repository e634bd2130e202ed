#!/bin/sh
#SBATCH --job-name=batch --ntasks=2 --time=5
#SBATCH --output=batch.out
srun echo step
