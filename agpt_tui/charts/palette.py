"""Colours and markers, for dark and light themes."""

# For a dark background and for a light one.
_COLOURS = (
    ("#56b4e9", "#0072b2"),
    ("#e69f00", "#965800"),
    ("#2ec495", "#007a5a"),
    ("#e483b8", "#b0407f"),
    ("#f0e442", "#6b6400"),
    ("#a78bfa", "#6d3fd1"),
    ("#ff6b50", "#c8301a"),
    ("#d8d8d8", "#303030"),
    ("#9bd050", "#3d7000"),
    ("#40e0e0", "#006f7a"),
)
_MARKERS = "●■▲◆▼○□△◇▽✚"  # one more than the colours, so that pairs repeat only after 110
_BACKGROUNDS = {True: "#121212", False: "#e0e0e0"}


def colour(style: int | None, dark: bool) -> str:
    """None is grey."""
    if style is None:
        return "#808080" if dark else "#777777"
    on_dark, on_light = _COLOURS[style % len(_COLOURS)]
    return on_dark if dark else on_light


def marker(style: int) -> str:
    return _MARKERS[style % len(_MARKERS)]


def faded(rgb: str, opacity: float, dark: bool) -> str:
    """The colour, blended with the background."""
    channels = zip(bytes.fromhex(rgb[1:]), bytes.fromhex(_BACKGROUNDS[dark][1:]), strict=True)
    mixed = bytes(round(opacity * front + (1 - opacity) * back) for front, back in channels)
    return f"#{mixed.hex()}"
