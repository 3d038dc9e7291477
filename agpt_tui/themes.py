"""The light theme's colours. Textual's own amber, green and cyan are too pale on its grey."""

from dataclasses import replace
from typing import Any

from rich.terminal_theme import TerminalTheme
from textual.app import App
from textual.theme import BUILTIN_THEMES

_ANSI = [
    (0, 0, 0),
    (160, 35, 30),  # red
    (30, 100, 20),  # green
    (120, 75, 0),  # yellow
    (30, 70, 170),  # blue
    (110, 50, 145),  # magenta
    (0, 92, 125),  # cyan
    (247, 247, 247),
]


def darken_light_theme(app: App[Any]) -> None:
    """So that coloured text has a contrast of 4.5 to 1, as WCAG asks."""
    light = BUILTIN_THEMES["textual-light"]
    app.register_theme(replace(light, accent="#1565c0", warning="#a86400", success="#2e8540"))
    app.ansi_theme_light = TerminalTheme((224, 224, 224), (0, 0, 0), _ANSI)
