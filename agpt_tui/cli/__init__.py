"""The agpt command."""
