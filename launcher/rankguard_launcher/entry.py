"""The `rankguard` command."""

import gc
import signal


def main() -> None:
    # Before anything slow, so that an early signal is kept for the job instead of killing us.
    early = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    signal.pthread_sigmask(signal.SIG_BLOCK, early)
    gc.set_threshold(50_000)  # past what start-up allocates, none of which is garbage
    from rankguard_launcher import cli

    cli.main()
