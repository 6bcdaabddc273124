"""The entry point. What a command needs is imported when it runs, so that --help is quick."""

import os
import signal
import sys
from collections.abc import Sequence

from kproxy import __version__, logs
from kproxy.cli.usage import usage
from kproxy.config.flags import parse_flags
from kproxy.config.kinds import quote
from kproxy.errors import KproxyError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KproxyError as error:
        print(f"kproxy: {logs.escape(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has seen enough. Python flushes again on exit, and must not fail there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _dispatch(argv: Sequence[str]) -> int:
    flags, arguments = parse_flags(argv)
    if flags["--help"]:
        print(usage())
    elif arguments:
        is_boolean = arguments[0].lower() in ("true", "false")
        advice = f"write a boolean flag as --flag={arguments[0]}" if is_boolean else "see --help"
        raise KproxyError(f"unexpected argument {quote(arguments[0])}; {advice}")
    elif flags["--version"] in ("true", "raw"):
        print(f"kproxy {__version__}")
    else:
        from kproxy.cli import proxy

        proxy.run(flags)
    return 0
