processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
learning_rate: 1.0e-4
warmup_steps: 2
lr_schedule: linear
total_batch_size: 16
batch_size: 1
max_length: 512
max_epochs: 3
val_ratio: 0
eval_generations: 0
precision: bf16
