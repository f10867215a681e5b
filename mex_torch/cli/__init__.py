"""The command line. Torch is imported only once the arguments are read, so `--help` is quick."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from mex_torch.cli.arguments import parser
from mex_torch.errors import MexError, unknown_name


def main(argv: Sequence[str] | None = None) -> int:
    parsed, unknown = parser().parse_known_args(argv)
    arguments = vars(parsed)
    # As with `python -m`, so that `--env module:Id-v0` finds a module in the current folder.
    sys.path.append(str(Path.cwd()))
    try:
        flags = arguments.pop("flags")
        if unknown:
            raise unknown_name("option", unknown[0].partition("=")[0], flags)
        return arguments.pop("command")(**arguments)
    except MexError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
