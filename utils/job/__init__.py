"""The processes of a job: ranks, the watchdog, stopping and background work."""
