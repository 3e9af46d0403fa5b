"""Progress of a training, in tokens of the vocabulary that it is to make."""

from collections.abc import Callable

# Takes the amount of work that was done since the last call.
Progress = Callable[[int], None]


def scaled(on_progress: Progress, share: int, total: int, curve: Callable[[int], float] = float) -> Progress:
    """For one phase of a training: `total` units of the phase's own work count as `share` units of the whole.

    Where the units are not equally slow, `curve(n)` is in proportion to the time that the first `n` take.
    """
    done, total = 0, max(total, 1)

    def advance(amount: int) -> None:
        nonlocal done
        before, done = done, min(done + amount, total)
        on_progress(round(share * curve(done) / curve(total)) - round(share * curve(before) / curve(total)))

    return advance
