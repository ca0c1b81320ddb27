"""`raytrainer serve`: a model behind HTTP, until it is told to stop."""

import argparse
import dataclasses
import signal
import sys
import time

from raytrainer.cli.arguments import MODEL_HELP, Parser, offer
from raytrainer.config.help import field_help
from raytrainer.serving.settings import ServeSettings

_METAVARS = {"name": "NAME", "host": "H", "port": "P", "device": "auto|cpu|cuda|mps", "quantize": "int8"}


def serve_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    fields = {field.name: field for field in dataclasses.fields(ServeSettings)}
    for name, text in field_help(ServeSettings):
        flag, default = f"--{name.replace('_', '-')}", fields[name].default
        if default is False:
            parser.add_argument(flag, action="store_true", help=text)
        else:
            shown = "" if default is None else f" Default: {default}."
            metavar = _METAVARS.get(name, "N")
            offer(
                parser.add_argument(flag, metavar=metavar, default=default, help=text + shown),
                fields[name].type,
            )
    parser.add_argument("--ray-logs", action="store_true", help="Show Ray's own log lines.")


def run_serve(args: argparse.Namespace) -> None:
    from raytrainer.api.serving import serve

    settings = {field.name: getattr(args, field.name) for field in dataclasses.fields(ServeSettings)}
    name = ServeSettings(**settings).served_name
    with serve(ray_logs=args.ray_logs, **settings) as url:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            print(f"serving {name} at {url}/v1, with a playground at {url}; Ctrl-C stops it", flush=True)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            print("stopping", file=sys.stderr)
