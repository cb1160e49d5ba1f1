"""The one place that reaches private torch APIs."""
