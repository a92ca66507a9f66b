#!/bin/bash
# A run that outlives its time limit and pre-emption: it saves when warned, queues again, and goes on.
#
#   sbatch configs/examples/train.sbatch --config run.yaml --output_dir /shared/runs/first
#
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The notice must cover a step and a save. A 30B model's 366 GB take about 6 minutes at 1 GB/s.
#SBATCH --signal=B:USR1@900

warned=
pass_on() {
    warned=yes
    kill -USR1 "$job" # srun hands it to each torchrun, and that to its ranks
}
trap pass_on USR1

# torchrun dies of SIGUSR1 unless told to handle it, and kills its ranks 30 s after a signal unless told to wait.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840
srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node gpu --max-restarts 3 \
    --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" \
    --rdzv_endpoint "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):29500" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m shardtune.launch.train "$@" &
job=$!

wait "$job" # returns early when a signal comes
status=$?
if [ -n "$warned" ]; then
    wait "$job"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
