"""Training: its options, the loop, and the engines that take its steps."""
