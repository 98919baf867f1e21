"""Runs Home Assistant's core, MQTT integration and automations, and none of its others.

Usage: assistant.py FOLDER HTTP_PORT MQTT_PORT [USER PASSWORD], under Home Assistant's Python.
It prints each state that an entity takes, and each run of an automation.
"""

import asyncio
import logging
import sys
from pathlib import Path

from homeassistant import auth, bootstrap, config_entries, core, loader
from homeassistant.setup import async_setup_component

AUTOMATIONS = [
    {
        "alias": "topic",
        "triggers": [{"trigger": "mqtt", "topic": "door/bell"}],
        "actions": [{"action": "switch.toggle", "target": {"entity_id": "switch.porch"}}],
    },
    {
        "alias": "entity",
        "triggers": [{"trigger": "state", "entity_id": "binary_sensor.bell", "to": "on"}],
        "actions": [],
    },
]


@core.callback
def show(event):
    if event.event_type == "automation_triggered":
        print("fired", event.data["name"], flush=True)
    elif state := event.data["new_state"]:
        print("state", state.entity_id, state.state, flush=True)


async def main(folder, http_port, port, *login):
    Path(folder, "configuration.yaml").touch()
    hass = core.HomeAssistant(folder)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    http = {"server_host": "127.0.0.1", "server_port": int(http_port)}  # MQTT depends on it.
    config = {"automation": AUTOMATIONS, "http": http}
    hass.config_entries = config_entries.ConfigEntries(hass, config)
    assert await bootstrap.async_load_base_functionality(hass)
    hass.auth = await auth.auth_manager_from_config(hass, [], [])
    for name in ("state_changed", "automation_triggered"):
        hass.bus.async_listen(name, show)
    assert await async_setup_component(hass, "homeassistant", config)

    # This is the form that a user fills in under "Add integration". It tries the broker.
    form = await hass.config_entries.flow.async_init("mqtt", context={"source": "user"})
    answers = {"broker": "127.0.0.1", "port": int(port)}
    answers["other_settings"] = {"set_client_cert": False, "set_ca_cert": "off", "transport": "tcp"}
    answers |= dict(zip(("username", "password"), login, strict=False))
    result = await hass.config_entries.flow.async_configure(form["flow_id"], answers)
    assert result["type"] == "create_entry", result

    assert await async_setup_component(hass, "automation", config)
    await hass.async_start()
    print("running with", *sorted(hass.config.top_level_components), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(main(*sys.argv[1:]))
