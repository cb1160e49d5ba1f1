"""How a job runs: launchers, the watchdog and clean-up."""
