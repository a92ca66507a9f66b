# Fine-tune GPT-2 on Dolly's instruction records, each as one text.
#
#   shardtune prepare --data hf:databricks/databricks-dolly-15k --name dolly --output_dir dolly_shards
#   torchrun --nproc_per_node 2 launch/train.py --config configs/examples/gpt2_dolly.yaml
model: gpt2
data: dolly_shards
output_dir: outputs/gpt2_dolly
val_ratio: 0.05

max_length: 1024
total_batch_size: 32768
batch_size: 8
max_epochs: 3

learning_rate: 3.0e-5
eval_interval: 50
early_stopping_patience: 3
