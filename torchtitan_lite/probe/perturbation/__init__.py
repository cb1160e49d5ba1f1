"""The experiments of the job that is repeated under the control `perturbation`. What that job trains is of no use."""
