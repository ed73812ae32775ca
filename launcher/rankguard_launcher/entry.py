"""The `rankguard` command."""

import gc
import signal


def main() -> None:
    # Before anything slow, so that an early signal is kept for the job instead of killing us.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gc.set_threshold(50_000)  # past what start-up allocates, none of which is garbage
    from rankguard_launcher import cli

    cli.main()
