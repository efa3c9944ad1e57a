"""The graftd daemon. docs/architecture.md maps its layers."""
