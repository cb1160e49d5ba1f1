"""From a selection to a result: plans jobs, runs them and judges them."""
