"""The `circuits` command. Each command imports what it needs when it runs, so `--help` answers at once."""

import sys
import traceback

import typer

from circuits.cli.audit import audit
from circuits.cli.demo import demo
from circuits.cli.doctor import doctor
from circuits.cli.gate import gate
from circuits.cli.lens import lens
from circuits.cli.protect import protect
from circuits.cli.study import study
from circuits.errors import CircuitsError

app = typer.Typer(
    help="See how an open-weight chat model recognises and refuses harmful requests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, doctor, study, lens, audit, gate, protect):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (CircuitsError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)  # Python's own 1 would read as a failed gate
