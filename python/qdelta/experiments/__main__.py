"""Experiments on language models. Each keeps its work in a folder, and a rerun resumes."""

import argparse
import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

from qdelta import Error
from qdelta.experiments._settings import RULES, Compare, Dynamics, Protocol
from qdelta.memory._command import count, show

COMMANDS: dict[str, Any] = {"compare": Compare, "protocol": Protocol, "dynamics": Dynamics}


def _add_arguments(parser: argparse.ArgumentParser, settings: Any) -> None:
    if settings is Compare:
        meaning = f"those to train now, of {', '.join(RULES)} (all)"
        parser.add_argument(
            "--rules", nargs="+", choices=RULES, default=RULES, metavar="RULE", help=meaning
        )
        parser.add_argument("--seeds", type=count, default=3, metavar="N", help="of each (3)")
    else:
        parser.add_argument("model", help="a folder or a name on the Hub, with its tokenizer")
        parser.add_argument("--fla", action="store_true", help="it is a model of FLA's classes")
    if settings is Protocol:
        parser.add_argument("--templates", type=Path, help="a JSON list of memory.Template")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("folder", type=Path, help="for the results")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="cuda if there is one")
    for field in dataclasses.fields(settings):
        default: Any = field.default
        many, real = isinstance(default, tuple), isinstance(default, float)
        shown = " ".join(map(str, default)) if many else default
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=float if real else count,
            nargs="+" if many else None,
            default=default,
            metavar="X" if real else "N",
            help=f"{field.metadata['help']} ({shown})",
        )


def _run() -> None:
    parser = argparse.ArgumentParser("python -m qdelta.experiments", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, kind in COMMANDS.items():
        _add_arguments(commands.add_parser(name, help=kind.__doc__, description=kind.__doc__), kind)
    options = vars(parser.parse_args())
    name = options.pop("command")
    flags = {field.name: options.pop(field.name) for field in dataclasses.fields(COMMANDS[name])}
    settings = COMMANDS[name](**flags)
    # Only now, since torch and transformers take seconds to import.
    report = importlib.import_module(f"qdelta.experiments._{name}").run(settings, **options)
    (options["folder"] / "report.md").write_text(report, encoding="utf-8")
    show(report)


if __name__ == "__main__":
    try:
        _run()
    except (Error, OSError) as error:
        sys.exit(f"qdelta: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"qdelta: {error}. See the extras 'qdelta[experiments]' and 'qdelta[fla]'.")
    except KeyboardInterrupt:
        sys.exit("\nStopped. The same command goes on from what is saved.")
