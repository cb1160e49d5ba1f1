"""From a selection of tests to their results, in four steps: plan, execute, judge, tidy. Start at `run.py`."""
