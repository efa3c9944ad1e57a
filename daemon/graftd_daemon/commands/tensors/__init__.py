"""Commands that change a tensor's type, shape or elements."""
