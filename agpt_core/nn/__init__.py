"""Parameters, layers and optimizers."""
