# Qwen3-4B on 8 GPUs of 80 GB, learning every reply of the target. The memory is computed by `plan`, not measured.
#
#   torchrun --nproc_per_node 8 launch/train.py --config configs/examples/qwen3_4b_expanded.yaml --data train.json
model: Qwen/Qwen3-4B
extractor: expanded
enable_thinking: false
output_dir: outputs/qwen3_4b_expanded

# Per GPU: 16 GiB of weights, gradients and optimiser state, and 37 GiB of activations for 3 x 2048 tokens.
deepspeed: zero2
max_length: 2048
batch_size: 3
total_batch_size: 512 # 64 samples a rank, so that each holds whole conversations to share within

learning_rate: 1.0e-5
max_epochs: 3
early_stopping_patience: 3
