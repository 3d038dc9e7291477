"""Evaluation: the loss under each protocol, other scores, and the check for contamination."""
