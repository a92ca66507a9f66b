# Qwen3-30B-A3B on 8 GPUs of 80 GB, learning each item's continuation. The memory is computed by `plan`, not measured.
#
#   torchrun --nproc_per_node 8 launch/train.py --config configs/examples/qwen3_30b_a3b_continuation.yaml --data train.json
#
# A GPU's eighth of 30.5B parameters takes 7.1 GiB as weights and 42.7 GiB in the optimiser. Gradients in fp32 would add
# 14.2 GiB, making 64 GiB and leaving too little for anything else. In bf16 they take 7.1 GiB, and little is lost,
# because a rank sums at most two micro-batches. With that there is no need to offload, which would be slower and take
# over 600 GiB of host memory. If it still does not fit: --batch_size 2, and then --deepspeed zero3_offload.
model: Qwen/Qwen3-30B-A3B
extractor: continuation
enable_thinking: false
output_dir: outputs/qwen3_30b_a3b_continuation

# A layer's experts, 604M parameters, are gathered as one. The file keeps only one such block at a time, reduces
# gradients in buckets of 50M and updates 200M parameters at once, so these buffers stay near 3.5 GiB in all.
deepspeed: configs/examples/qwen3_30b_a3b_zero3.json
grad_accum_dtype: bf16
activation_checkpointing: true
max_length: 2048
batch_size: 4
total_batch_size: 64

learning_rate: 1.0e-5
max_epochs: 3
early_stopping_patience: 3
