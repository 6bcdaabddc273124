import json
import subprocess
import sys

import pytest

AWKWARD = "é\nINFO forged\r\x1b[2J\x9b\u2028\u202e\udc80"


def logged(statements, **settings):
    """Logging is set up for a whole process, so each case gets its own."""
    program = f"""
import logging
from kproxy import logs
from kproxy.config.settings import Logging
logs.configure(Logging(**{settings}))
log = logging.getLogger("kproxy.test")
{statements}"""
    command = [sys.executable, "-X", "utf8", "-c", program]
    return subprocess.run(command, capture_output=True, check=True).stderr.decode().splitlines()


def test_a_users_text_cannot_start_a_line_or_drive_the_terminal():
    [line] = logged(f"log.warning('name %s', {AWKWARD!a})")
    assert line.endswith(r"Z WARNING name é\nINFO forged\r\x1b[2J\x9b\u2028\u202e\udc80")


def test_json_keeps_the_text_as_it_was():
    [line] = logged(f"log.error('%s', {AWKWARD!a}, exc_info=ValueError('why'))", json=True)
    assert line.isascii()
    assert json.loads(line).items() >= {"msg": AWKWARD, "err": "ValueError: why"}.items()


def test_an_exception_stays_on_its_line():
    [line] = logged(r"log.error('failed', exc_info=ValueError('a\nb'))")
    assert line.endswith(r"ERROR failed\nValueError: a\nb")


@pytest.mark.parametrize(("verbosity", "shown"), [(1, ["fact"]), (2, ["fact", "detail"])])
def test_verbosity_adds_our_details_but_never_a_librarys(verbosity, shown):
    statements = "log.info('fact'); log.debug('detail'); logging.getLogger('lib').info('token')"
    assert [line.split()[-1] for line in logged(statements, verbosity=verbosity)] == shown
