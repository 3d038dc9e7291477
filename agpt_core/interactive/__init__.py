"""The child process that does the TUI's numerical work, and its requests and answers."""
