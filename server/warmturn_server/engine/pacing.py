"""Uses the measured time of steps to keep replies flowing beside long prompts, and beside other tenants' work."""

from time import monotonic
from typing import NamedTuple

# A prefill chunk beside running replies may take as long as this many decode steps.
_DECODE_STEPS_PER_CHUNK = 5
# Smaller chunks would spend most of their time reading the weights.
_MIN_CHUNK = 16
# A tenant's next turn is expected for this long after its reply.
_CONVERSING_SECONDS = 2
# For this long it also counts as having a reply, so that a turn that follows at once waits for no long step.
_BETWEEN_TURNS_SECONDS = 0.2
_FULL_STEPS_BETWEEN_TIMINGS = 64
# In fair steps. With many tenants even those are slow, and the rest of their work must still advance.
_LEAST_ALLOWANCE = 1.15
# How long a step may take, as a multiple of a tenant's step alone. It is under 2 because a turn also waits for its
# prompt, and a busy host makes even lone steps slower.
_USUAL_ALLOWANCE = 1.6
# A tenant's last steps alone are slowed by the arrival of the others, and would raise its allowance while they stay.
_QUIET_RISE_PER_STEP = 1.002
_LONGEST_QUICK_PROMPT = 64


class PrefillBudget:
    """Sizes the prefill chunks that share a step with running replies, so that those keep flowing."""

    def __init__(self) -> None:
        self._decode_seconds = 0.0  # of a step that only decodes
        self.token_seconds = 0.0  # of one prompt token; it grows along a prompt, with its attention

    @property
    def is_known(self) -> bool:
        """Whether both kinds of step have been timed."""
        return bool(self._decode_seconds and self.token_seconds)

    def chunk(self, limit: int) -> int:
        """Returns how many prompt tokens the next step may take, up to `limit`."""
        affordable = int(_DECODE_STEPS_PER_CHUNK * self._decode_seconds / self.token_seconds) if self.is_known else 0
        return min(limit, max(affordable, _MIN_CHUNK))

    def observe(self, num_decoding: int, num_prompt_tokens: int, seconds: float) -> None:
        """Updates the cost estimates with a step that has run."""
        if not num_prompt_tokens:
            self._decode_seconds = _moving_average(self._decode_seconds, seconds)
        elif num_prompt_tokens >= _MIN_CHUNK:
            own = max(seconds - self._decode_seconds, seconds / 2) if num_decoding else seconds
            self.token_seconds = _moving_average(self.token_seconds, own / num_prompt_tokens)


class Contest(NamedTuple):
    """What `TimeShare` knew as it decided a step. The default is for one in which no tenant has more than another."""

    num_lone_rows: int = 0
    num_fair_rows: int = 0
    is_full: bool = True


class TimeShare:
    """Keeps the tenant with the fewest replies at about half of its lone speed or more, whatever others run.

    A *fair step* has no more replies of any tenant than that one has, and no prompt. A *full step* has everything. What
    full steps take beyond an allowance is a debt, which fair steps pay off. So on a device where more rows cost
    little, nearly every step is full.
    """

    def __init__(self) -> None:
        self._seconds_by_rows: dict[int, float] = {}  # of steps that only decode
        self._quiet_seconds_by_rows: dict[int, float] = {}  # the same, but slow to follow a busy host
        self._num_full_steps = self.num_fair_steps = 0  # in a row
        self._debt_seconds = 0.0
        self._replied_at: dict[str, float] = {}  # by tenant
        self._num_steps = 0
        self._repaid_at_step: dict[str, int] = {}  # by tenant: when its last quick prompt is made up for

    def decide(self, num_lone_rows: int, num_tenants: int) -> Contest:
        """Decides the next step, given how many replies a fair one would have of how many tenants."""
        num_fair_rows = num_lone_rows * num_tenants
        is_timed = num_fair_rows in self._seconds_by_rows and self._num_full_steps < _FULL_STEPS_BETWEEN_TIMINGS
        is_full = is_timed and self._debt_seconds <= 0
        self._num_full_steps = self._num_full_steps + 1 if is_full else 0
        self.num_fair_steps = 0 if is_full else self.num_fair_steps + 1
        return Contest(num_lone_rows, num_fair_rows, is_full)

    def allows_quick_prompt(self, tenant: str, num_tokens: int) -> bool:
        """Decides whether a short prompt joins the next step whole. A tenant's may average one token a step."""
        if num_tokens > _LONGEST_QUICK_PROMPT or self._num_steps < self._repaid_at_step.get(tenant, 0):
            return False
        self._repaid_at_step[tenant] = self._num_steps + num_tokens
        return True

    def observe(self, num_decoding: int, num_prompt_tokens: int, seconds: float, contest: Contest) -> None:
        """Updates the debt and the estimates with a step that has run."""
        self._num_steps += 1
        if not num_prompt_tokens:
            usual = _moving_average(self._seconds_by_rows.get(num_decoding, 0), seconds)
            self._seconds_by_rows[num_decoding] = usual
            quiet = self._quiet_seconds_by_rows.get(num_decoding, usual)
            self._quiet_seconds_by_rows[num_decoding] = min(usual, quiet * _QUIET_RISE_PER_STEP)
        if not (fair_seconds := self._seconds_by_rows.get(contest.num_fair_rows)):
            self._debt_seconds = 0
            return
        lone_seconds = self._quiet_seconds_by_rows.get(contest.num_lone_rows, fair_seconds)
        allowed = min(max(_USUAL_ALLOWANCE * lone_seconds, _LEAST_ALLOWANCE * fair_seconds), 2 * fair_seconds)
        spent = seconds if contest.is_full else fair_seconds  # a fair step pays, even if it was slow
        self._debt_seconds = max(0, self._debt_seconds + spent - allowed)

    def note_reply(self, tenant: str) -> None:
        """Records that a tenant's reply has just left the batch."""
        self._replied_at[tenant] = monotonic()

    def expects_another(self, tenants: set[str]) -> bool:
        """Returns whether tenants are conversing, and these are not the only one."""
        conversing = self._replied_within(_CONVERSING_SECONDS)
        return bool(conversing) and len(tenants | conversing) > 1

    def between_turns(self) -> set[str]:
        """Returns the tenants whose replies have only just ended."""
        return self._replied_within(_BETWEEN_TURNS_SECONDS)

    def _replied_within(self, seconds: float) -> set[str]:
        now = monotonic()
        self._replied_at = {tenant: at for tenant, at in self._replied_at.items() if now - at < _CONVERSING_SECONDS}
        return {tenant for tenant, at in self._replied_at.items() if now - at < seconds}


def _moving_average(old: float, new: float) -> float:
    # Capped, so that one slow step in which the thread lost its core moves it little.
    return old + (min(new, 2 * old) - old) / 4 if old else new
