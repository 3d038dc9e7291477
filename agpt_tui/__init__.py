"""The terminal front ends: Typer commands and the Textual app."""
