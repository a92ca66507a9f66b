# GPT-2 124M from scratch on 10B tokens of FineWeb-Edu, with the GPT-3 paper's optimiser settings for that size.
#
#   shardtune prepare --data hf:HuggingFaceFW/fineweb-edu --subset sample-10BT --name edufineweb --output_dir edu_fineweb10B
#   torchrun --nproc_per_node 8 launch/train.py --config configs/examples/gpt2_fineweb_edu.yaml
model: gpt2
from_scratch: true
data: edu_fineweb10B
output_dir: outputs/gpt2_fineweb_edu

max_length: 1024
total_batch_size: 524288
batch_size: 16
max_steps: 19073 # 10B tokens

learning_rate: 6.0e-4
min_lr: 6.0e-5
warmup_steps: 715
adam_beta2: 0.95
weight_decay: 0.1

eval_interval: 250
eval_steps: 20
