import functools
import threading

import pytest

from glt_jax.training.epoch_writer import EpochWriter

TIMEOUT_SECONDS = 60


def make_history(scores):
    return [
        {"epoch": epoch, "validation": {"score": score, "standard_error": 0.0}}
        for epoch, score in enumerate(scores, 1)
    ]


def submit_during_the_first_write(writer, scores, write):
    """Submits an epoch for each score. The write of epoch 1 ends only after the last submission."""
    write_started = threading.Event()
    all_submitted = threading.Event()

    def write_when_submitted(epoch):
        write_started.set()
        assert all_submitted.wait(TIMEOUT_SECONDS)
        write(epoch)

    for epoch in range(1, len(scores) + 1):
        writer.submit(make_history(scores[:epoch]), functools.partial(write_when_submitted, epoch))
        assert write_started.wait(TIMEOUT_SECONDS)
    all_submitted.set()


def test_slow_writes_skip_all_but_the_best_and_the_latest_epoch():
    written_epochs = []
    with EpochWriter() as writer:
        submit_during_the_first_write(writer, [0.1, 0.5, 0.9, 0.2, 0.3, 0.4], written_epochs.append)
    assert written_epochs == [1, 3, 6]


def test_nothing_is_written_after_a_failure_and_the_error_is_raised():
    written_epochs = []

    def write_or_fail(epoch):
        if epoch == 2:
            raise OSError("No space left on device")
        written_epochs.append(epoch)

    with pytest.raises(OSError, match="No space"), EpochWriter() as writer:
        submit_during_the_first_write(writer, [0.1, 0.9, 0.2], write_or_fail)
    assert written_epochs == [1]


def test_an_interrupt_still_writes_the_latest_epoch():
    written_epochs = []
    with pytest.raises(KeyboardInterrupt), EpochWriter() as writer:
        submit_during_the_first_write(writer, [0.9, 0.1, 0.2], written_epochs.append)
        raise KeyboardInterrupt
    assert written_epochs == [1, 3]
