"""Legible colours. Textual's amber, green and cyan are too pale on grey, and its red too dark."""

from dataclasses import replace
from typing import Any

from rich.terminal_theme import TerminalTheme
from textual.app import App
from textual.theme import BUILTIN_THEMES

_LIGHT_ANSI = [
    (0, 0, 0),
    (160, 35, 30),  # red
    (30, 100, 20),  # green
    (120, 75, 0),  # yellow
    (30, 70, 170),  # blue
    (110, 50, 145),  # magenta
    (0, 92, 125),  # cyan
    (247, 247, 247),
]
_DARK_ANSI = [
    (26, 26, 26),
    (255, 130, 130),  # red
    (152, 224, 36),  # green
    (253, 151, 31),  # yellow
    (175, 135, 255),  # blue
    (255, 125, 190),  # magenta
    (88, 209, 235),  # cyan
    (196, 197, 181),
]


def raise_contrast(app: App[Any]) -> None:
    """So that coloured text has a contrast of 4.5 to 1, as WCAG asks."""
    light = BUILTIN_THEMES["textual-light"]
    app.register_theme(replace(light, accent="#1565c0", warning="#a86400", success="#2e8540"))
    app.ansi_theme_light = TerminalTheme((224, 224, 224), (0, 0, 0), _LIGHT_ANSI)
    dark = BUILTIN_THEMES["textual-dark"]
    cursor = {"block-cursor-background": "#0562b0"}
    app.register_theme(replace(dark, variables=dark.variables | cursor))
    app.ansi_theme_dark = TerminalTheme((12, 12, 12), (217, 217, 217), _DARK_ANSI)
