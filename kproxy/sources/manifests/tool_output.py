"""Removes what helm and kubectl print around manifests. Each line keeps its number."""

import re

# No line of a manifest starts like these messages: it would be a top-level field that no kind has.
_MESSAGE = re.compile(
    r"\n(?:Pull(?:ed|ing): |Digest: |Warning: |WARNING: |level=[A-Z]+ msg="
    # helm's --dependency-update
    r"|Getting updates for |Hang tight while |\.\.\.Successfully got |Update Complete\. "
    r"|Saving \d+ charts|Downloading \S+ from repo |Already downloaded |Deleting outdated charts"
    r"|Dependency \S+ did not declare )[^\n]*"
)
# helm's install, upgrade, status and `get all` start with this. Values may precede the manifests.
_RELEASE = re.compile(r"\nNAME: .*\nLAST DEPLOYED: ")
_MANIFESTS = re.compile(r"\n(?:HOOKS|MANIFEST):(?=\n)")
_NOTES = re.compile(r"\nNOTES:\n")
# `kubectl cluster-info dump` has pods' logs between the objects.
_POD_LOG = re.compile(r"\n==== START logs for .*?(?:==== END logs for [^\n]*|\Z)", re.DOTALL)
_HEAD = 1 << 14


def manifests_only(text: str) -> str:
    # The patterns start with a line break, which is faster to search for than `^`.
    head = f"\n{text[:_HEAD]}"
    if not any(each.search(head) or each.search(text) for each in (_MESSAGE, _RELEASE, _POD_LOG)):
        return text  # which may be large
    text = "\n" + text.replace("\r\n", "\n").replace("\r", "\n")
    text = _MESSAGE.sub("\n", _POD_LOG.sub(lambda log: _blank(log[0]), text))
    release = _RELEASE.search(text, 0, _HEAD)
    if release and (start := _MANIFESTS.search(text, release.end())):
        notes = _NOTES.search(text, start.end())
        body = text[start.start() : notes.start() if notes else None]
        text = _blank(text[: start.start()]) + _MANIFESTS.sub("\n---", body)
    return text[1:]


def _blank(text: str) -> str:
    return "\n" * text.count("\n")
