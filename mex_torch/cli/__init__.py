"""The command line. Torch is imported only once the arguments are read, so `--help` is quick."""

import codecs
import io
import re
import signal
import sys
import warnings
from collections.abc import Sequence

from mex_torch.cli.arguments import HELP_ALL, parser
from mex_torch.errors import MexError, unknown_name
from mex_torch.settings.retired import refuse_retired

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # Gymnasium colours its warnings, even in a pipe


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A folder's name may hold what the terminal's encoding lacks, and that must not end a run.
        is_utf8 = codecs.lookup(sys.stdout.encoding).name == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {_COLOUR.sub('', str(message))}\n"
    try:
        argv = sys.argv[1:] if argv is None else argv
        parsed, unknown = parser(lists_constants=HELP_ALL in argv).parse_known_args(argv)
        arguments = vars(parsed)
        flags = arguments.pop("flags")
        if options := [each.partition("=")[0] for each in unknown]:
            refuse_retired(options)
            raise unknown_name("option", options[0], flags)
        return arguments.pop("command")(**arguments)
    except MexError as error:
        print("error:", *str(error).splitlines(), *getattr(error, "__notes__", ()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
