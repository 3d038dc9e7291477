"""Language models and their checkpoints."""
