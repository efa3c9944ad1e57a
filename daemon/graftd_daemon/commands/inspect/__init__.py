"""Commands that read tensors' values: statistics, pictures, differences and health."""
