"""Open checkpoints and who is working on them. The only place where a change is committed."""
