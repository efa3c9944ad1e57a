"""What tensors mean to a framework, and what must follow when they are edited."""
