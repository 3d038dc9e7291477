"""Reading and filling the TUI's screen in tests."""

import asyncio
import time

from textual.widgets import Input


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
