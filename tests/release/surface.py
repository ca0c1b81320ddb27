"""Describes the public surface of whichever raytrainer is installed, in the form of surface.json."""

import argparse
import inspect
from unittest import mock

import raytrainer


def parameters(function):
    """Each parameter as [name, kind], with the repr of its default if it has one."""
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
        described.append([name, parameter.kind.name, *default])
    return described


def arguments(command):
    """The positional arguments of a command in their order, and its flags by name."""
    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=KeyboardInterrupt
    ) as parse:
        raytrainer.main([command])
    found = {"positional": [], "flags": {}}
    for action in parse.call_args.args[0]._actions:
        described = {
            "nargs": action.nargs,
            "required": action.required,
            "choices": list(action.choices or ()),
        }
        found["flags"] |= dict.fromkeys(action.option_strings, described)
        if not action.option_strings:
            found["positional"].append(described)
    return found


def http_schema(openapi):
    """The routes of an OpenAPI document, and the fields of each one's request and reply."""

    def fields(node, prefix=""):
        if isinstance(node, list):
            return {name for item in node for name in fields(item, prefix)}
        if not isinstance(node, dict):
            return set()
        if "$ref" in node:
            return fields(openapi["components"]["schemas"][node["$ref"].rpartition("/")[2]], prefix)
        own = node.get("properties", {})
        inner = (fields(part, f"{prefix}{name}.") | {prefix + name} for name, part in own.items())
        return fields([part for key, part in node.items() if key != "properties"], prefix).union(*inner)

    return {
        f"{method.upper()} {path}": sorted(
            fields(route.get("requestBody"), "request.") | fields(route["responses"]["200"], "reply.")
        )
        for path, methods in openapi["paths"].items()
        for method, route in methods.items()
    }
