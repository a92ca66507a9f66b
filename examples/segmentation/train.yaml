model: examples.segmentation.model:Segmenter
augment: examples.segmentation.model:flip
hidden_size: 12
standardize: true
class_sampling: {nonempty: 2, empty: 0.5}
total_batch_size: 32
batch_size: 16
learning_rate: 0.02
max_epochs: 4
