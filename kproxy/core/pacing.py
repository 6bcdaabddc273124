"""Rate limits. Callers pass the time in, so none needs a clock."""

# How often to check for a flush. Subscribing to nftables' events would slow every large commit.
FLUSH_POLL_SECONDS = 0.5
# This many syncs in close succession start without delay. Any more count as churn.
BURST = 8
# Under churn the gap after a sync is as long as the sync, within these limits.
MIN_GAP, MAX_GAP = 0.02, 1.0
FIRST_RETRY = 0.1
# A sync for which a client waits keeps no longer gap than this, unless the last one failed.
URGENT_GAP = 0.1


class Pacer:
    """Spaces syncs out under churn and after failures, and otherwise lets them go at once."""

    def __init__(self, min_sync_period: float, max_retry: float) -> None:
        self._min_sync_period, self._max_retry = min_sync_period, max_retry
        self._ended = float("-inf")
        self._gap = MIN_GAP
        self._streak = 0
        self._retry = 0.0

    def delay(self, now: float) -> float:
        """How long a sync that is wanted now has to wait. Call it once for each sync."""
        quiet = now - self._ended
        self._streak = self._streak + 1 if quiet < self._gap else 0
        churn_gap = self._gap if self._streak >= BURST else 0
        return max(0, max(self._min_sync_period, self._retry, churn_gap) - quiet)

    def urgent_delay(self, now: float) -> float:
        return max(0, max(self._retry, URGENT_GAP) - (now - self._ended))

    def succeeded(self, started: float, ended: float) -> None:
        self._ended, self._retry = ended, 0
        self._gap = min(max(ended - started, MIN_GAP), MAX_GAP)

    def failed(self, ended: float, *, progressed: bool) -> None:
        """Back off after a failed sync, unless `progressed` says that the next one will differ."""
        self._ended = ended
        self._retry = 0 if progressed else min(max(2 * self._retry, FIRST_RETRY), self._max_retry)


class RepairLimiter:
    """Delays repairs of the rules while another program undoes each one at once.

    Services fail during the delay, so the back-off ends as soon as one repair has lasted a short
    time.
    """

    _FREE = 3
    _HELD_SECONDS = 2.0
    _FIRST_DELAY, _MAX_DELAY = 0.5, 10.0

    def __init__(self) -> None:
        self._due = float("-inf")
        self._streak = 0
        self._delay = 0.0

    def delay(self, now: float) -> float:
        """How long the repair of damage that is found now has to wait."""
        if now < self._due:
            # A repair is already due. The poll, the audit and a failed sync can all report it.
            return round(self._due - now, 1)
        self._streak = self._streak + 1 if now - self._due < self._HELD_SECONDS else 1
        doubled = min(max(2 * self._delay, self._FIRST_DELAY), self._MAX_DELAY)
        self._delay = doubled if self._streak > self._FREE else 0
        self._due = now + self._delay
        return self._delay


class CpuBudget:
    """Holds a repeated job to a share of a core, and lets a few runs in a row go without a wait."""

    _SAVED_SECONDS = 10.0

    def __init__(self, share: float, max_rest: float = float("inf")) -> None:
        self._share, self._max_rest, self._paid_until = share, max_rest, float("-inf")

    def rest(self, now: float, cost: float) -> float:
        """How long to wait after a run that has used this much CPU time."""
        due = max(self._paid_until, now - self._SAVED_SECONDS) + cost / self._share
        self._paid_until = min(due, now + self._max_rest)
        return max(self._paid_until - now, 0)


class LogLimiter:
    """Admits a few log lines a minute, and only one about each subject."""

    _WINDOW_SECONDS = 60.0

    def __init__(self, lines: int) -> None:
        self._lines = lines
        self._logged: dict[object, float] = {}
        self._left_out = 0

    def admit(self, now: float, subject: object = None) -> str | None:
        """Return None to skip the line, or else a suffix that counts the lines skipped so far."""
        self._logged = {s: t for s, t in self._logged.items() if now - t < self._WINDOW_SECONDS}
        if subject in self._logged or len(self._logged) >= self._lines:
            self._left_out += 1
            return None
        self._logged[subject] = now
        left_out, self._left_out = self._left_out, 0
        return f" ({left_out} more not logged)" if left_out else ""
