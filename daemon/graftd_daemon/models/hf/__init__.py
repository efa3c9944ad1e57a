"""What a Hugging Face config says about the weights beside it."""
