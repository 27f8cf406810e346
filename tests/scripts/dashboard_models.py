"""Checks the dashboards against Grafana's models. Run it through tests/scripts/dashboard-models.

The SDK's `from_json` drops unknown keys and takes any string for an enum, so this walks its type annotations instead.
"""

import enum
import functools
import importlib
import inspect
import json
import re
import types
import typing
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.cog import variants
from grafana_foundation_sdk.models import dashboard, prometheus, units

FOLDER = Path(__file__).parents[2] / "dashboards"
UNITS = {unit for name, unit in vars(units).items() if name[0].isupper()}
# The Prometheus data source reads these from an annotation, and the SDK has no model of them.
UNMODELLED: dict[type, dict[str, Any]] = {dashboard.AnnotationQuery: {"step": str, "titleFormat": str}}


@functools.cache
def fields(model: Any) -> dict[str, Any]:
    """The type of each JSON key. Only `to_json` says which attribute has which key."""
    hints = typing.get_type_hints(model)
    settable = inspect.signature(model).parameters
    pairs = re.findall(r'"(\w+)"(?:\] =|:) self\.(\w+)', inspect.getsource(model.to_json))
    # What the constructor does not take is a constant, which tells the members of a union apart.
    known = {key: hints[name] if name in settable else typing.Literal[getattr(model(), name)] for key, name in pairs}
    return known | UNMODELLED.get(model, {})


def faults(value: Any, model: Any, path: str) -> Iterator[str]:
    """Every way in which `value` is not a `model`."""
    origin, arguments = typing.get_origin(model), typing.get_args(model)
    if model is variants.Dataquery:
        model = prometheus.Dataquery
    if model in (object, Any):
        return
    if origin in (typing.Union, types.UnionType):
        members = [member for member in arguments if value is None or member is not types.NoneType]
        yield from min((list(faults(value, member, path)) for member in members), key=len)
    elif origin is typing.Literal or isinstance(model, enum.EnumType):
        allowed = arguments or list(model)
        if value not in allowed:
            yield f"{path}: {value!r} is not one of {', '.join(map(str, allowed))}"
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from faults(item, arguments[0], f"{path}[{index}]")
    elif origin is dict and isinstance(value, dict):
        for key, item in value.items():
            yield from faults(item, arguments[1], f"{path}.{key}")
    elif hasattr(model, "to_json") and isinstance(value, dict):
        for key, item in value.items():
            yield from key_faults(key, item, model, path)
    elif type(value) is not model and (type(value), model) != (int, float):
        yield f"{path}: {value!r} is not a {model.__name__}"


def key_faults(key: str, value: Any, model: Any, path: str) -> Iterator[str]:
    if key not in fields(model):
        yield f"{path}.{key}: unknown key"
    elif key == "unit" and value not in UNITS:
        yield f"{path}.{key}: {value!r} is not a unit"
    else:
        yield from faults(value, fields(model)[key], f"{path}.{key}")


def plugin_faults(panel: dict[str, Any], path: str) -> Iterator[str]:
    """Checks what the dashboard's model leaves to the panel's plugin: options, custom settings and overrides."""
    try:
        plugin = importlib.import_module(f"grafana_foundation_sdk.models.{panel['type']}")
    except ModuleNotFoundError:
        yield f"{path}.type: {panel['type']!r} is not a panel"
        return
    custom = getattr(plugin, "FieldConfig", None)
    yield from faults(panel["options"], plugin.Options, f"{path}.options")
    config = panel["fieldConfig"]
    settings = [(f"custom.{key}", value) for key, value in config["defaults"].get("custom", {}).items()]
    settings += [(each["id"], each["value"]) for override in config["overrides"] for each in override["properties"]]
    for key, value in settings:
        if custom and key.startswith("custom."):
            yield from key_faults(key.removeprefix("custom."), value, custom, f"{path}.fieldConfig.custom")
        else:
            yield from key_faults(key, value, dashboard.FieldConfig, f"{path}.fieldConfig")


def dashboard_faults(board: dict[str, Any]) -> Iterator[str]:
    yield from faults(board | {"panels": []}, dashboard.Dashboard, "")
    for panel in board["panels"]:
        for each in [panel, *panel.get("panels", [])]:
            path = f"panel {each['title']!r}"
            if each["type"] == "row":
                yield from faults(each, dashboard.RowPanel, path)
            else:
                yield from faults(each, dashboard.Panel, path)
                yield from plugin_faults(each, path)


class Dashboards(unittest.TestCase):
    maxDiff = None

    def test_each_fits_the_models(self) -> None:
        files = sorted(FOLDER.glob("*.json"))
        self.assertTrue(files)
        for file in files:
            with self.subTest(file.name):
                self.assertEqual(list(dashboard_faults(json.loads(file.read_text()))), [])

    def test_a_mistake_is_found_at_any_depth(self) -> None:
        text = json.dumps(json.loads((FOLDER / "fleet.json").read_text()))
        for good, bad, fault in [
            ('"graphTooltip"', '"graphToolTip"', "graphToolTip: unknown key"),
            ('"includeAll"', '"include_all"', "include_all: unknown key"),
            ('"iconColor"', '"iconColour"', "iconColour: unknown key"),
            ('"gridPos"', '"gridpos"', "gridpos: unknown key"),
            ('"legendFormat"', '"legendformat"', "legendformat: unknown key"),
            ('"colorMode"', '"colourMode"', "colourMode: unknown key"),
            ('"fillOpacity"', '"opacity"', "opacity: unknown key"),
            ('"custom.width"', '"custom.wide"', "wide: unknown key"),
            ('"graphTooltip": 1', '"graphTooltip": 7', "7 is not one of"),
            ('"format": "table"', '"format": "grid"', "'grid' is not one of"),
            ('"placement": "bottom"', '"placement": "under"', "'under' is not one of"),
            ('"mode": "normal"', '"mode": "piled"', "'piled' is not one of"),
            ('"type": "color-text"', '"type": "colour-text"', "'colour-text' is not one of"),
            ('"type": "value"', '"type": "values"', "'values' is not one of"),
            ('"type": "stat"', '"type": "stats"', "'stats' is not a panel"),
            ('"unit": "short"', '"unit": "shrot"', "'shrot' is not a unit"),
            ('"instant": true', '"instant": "true"', "'true' is not a bool"),
        ]:
            with self.subTest(bad):
                self.assertIn(good, text)
                self.assertIn(fault, "\n".join(dashboard_faults(json.loads(text.replace(good, bad, 1)))))


if __name__ == "__main__":
    unittest.main()
