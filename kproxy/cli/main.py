"""The entry point. What a command needs is imported when it runs, so that --help is quick."""

import difflib
import os
import signal
import sys
from collections.abc import Sequence

from kproxy import __version__, logs
from kproxy.cli import subcommand
from kproxy.cli.commands import COMMANDS, ERROR_STATUS
from kproxy.cli.usage import plugin_usage, usage
from kproxy.config.flags import parse_flags
from kproxy.config.types import quote
from kproxy.errors import KproxyError

_KUBECTL_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig", "--node")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    command = argv[0] if argv and argv[0] in COMMANDS else None
    try:
        status = subcommand.run(command, argv[1:]) if command else _dispatch(argv)
        sys.stdout.flush()
    except KproxyError as error:
        print(f"kproxy: {logs.escape(str(error))}", file=sys.stderr)
        return ERROR_STATUS if command else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python flushes again on exit, which must not
        # fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def kubectl_plugin(argv: Sequence[str] | None = None) -> int:
    """`kubectl kproxy`: the commands alone, never the daemon. Flags may come before the command."""
    words = list(sys.argv[1:] if argv is None else argv)
    for index, word in enumerate(words):
        if word in COMMANDS and not (index and words[index - 1] in _KUBECTL_FLAGS):
            return main([words.pop(index), *words])
    if words == ["--version"]:
        return main(words)
    wants_help = set(words) <= {"-h", "--help"}
    print(plugin_usage(), file=sys.stdout if wants_help else sys.stderr)
    return 0 if wants_help else ERROR_STATUS


def _dispatch(argv: Sequence[str]) -> int:
    flags, words = parse_flags(argv)
    arguments = [word for word in words if word]  # kube-proxy passes over an unset "$EXTRA_ARGS"
    if flags["--help"]:
        print(usage())
    elif arguments:
        raise KproxyError(f"unexpected argument {quote(arguments[0])}; {_advice(arguments[0])}")
    elif flags["--version"] in ("true", "raw"):
        print(f"kproxy {__version__}")
    else:
        from kproxy.cli import proxy

        proxy.run(flags)
    return 0


def _advice(argument: str) -> str:
    if argument.lower() in ("true", "false"):
        return f"write a boolean flag as --flag={argument}"
    if close := difflib.get_close_matches(argument, COMMANDS, n=1):
        return f"did you mean `kproxy {close[0]} [flags]`?"
    return "see --help"
