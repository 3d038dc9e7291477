"""Reading and filling the TUI's screen in tests."""

import asyncio
import time

from textual.widgets import Input

from agpt_tui.background import Background
from agpt_tui.draft import Place, Section
from tests.support import TINY

AWKWARD = "[/b] [Enter KING] \x1b[31m三"
SHOWN = "[/b] [Enter KING] ␛[31m三"


def screen_text(app):
    return "\n".join(strip.text.rstrip() for strip in app.screen._compositor.render_strips())


async def settle(app, condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, screen_text(app)
        await asyncio.sleep(0.05)


async def see(app, *words):
    await settle(app, lambda: all(word in screen_text(app) for word in words))


async def fill(pilot, name, value):
    def fields():
        return [field for field in pilot.app.screen.query(Input) if name in (field.name, field.id)]

    await settle(pilot.app, fields)
    fields()[0].focus()
    fields()[0].value = value
    await pilot.pause()


async def answer(pilot, *texts):
    """Type each text into the dialog that asks for it, and press Enter."""
    for text in texts:
        await settle(pilot.app, lambda: getattr(pilot.app.focused, "id", None) == "answer")
        pilot.app.focused.value = text
        await pilot.press("enter")


async def go_to(pilot, section, key="", arm=None):
    """Put the form's cursor on a line. Without a key, it is an arm's name or the line that adds."""
    app, place = pilot.app, Place(Section[section], key, arm)
    await settle(app, lambda: place in getattr(app.screen, "places", ()))
    app.screen.lines.highlighted = app.screen.places.index(place)


async def set_key(pilot, key, value, section="COMMON", arm=None):
    await go_to(pilot, section, arm=arm)
    await pilot.press("enter")
    await answer(pilot, key, value)


async def at_rest(pilot):
    """The screen, once nothing more is being worked out or drawn."""
    before = None
    while True:
        await pilot.pause(0.1)
        now = screen_text(pilot.app)
        is_busy = Background.busy or any(worker.is_running for worker in pilot.app.workers)
        if now == before and not is_busy:
            return now
        before = now


def write_preset(tmp_path, corpus, **settings):
    lines = [
        f"{key} = {value!r}"
        for key, value in (
            {"corpus.source": str(corpus), **TINY, "synth.tokens": 5000} | settings
        ).items()
    ]
    lines += [
        "seeds = [1, 2]",
        "baseline = 'real'",
        "[arms.real]",
        "[arms.wrap]",
        "synth.method = 'wrap'",
    ]
    (tmp_path / "presets").mkdir(exist_ok=True)
    (tmp_path / "presets" / "quickstart.toml").write_text("\n".join(lines), encoding="utf-8")
