"""The ranks of a job: collectives, signals, the watchdog and the hardware."""
