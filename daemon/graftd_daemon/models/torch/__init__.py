"""What torch keeps beside a model's weights: optimizers, schedulers, masks and metadata."""
