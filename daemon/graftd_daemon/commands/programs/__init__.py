"""Methods that only programs call."""
