"""The `rankguard` command."""

import signal


def main() -> None:
    # Before anything slow, so that an early signal is kept for the job instead of killing us.
    early = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    signal.pthread_sigmask(signal.SIG_BLOCK, early)
    from rankguard_launcher import cli

    cli.main()
