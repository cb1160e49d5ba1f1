"""The experiments of the job that is repeated under the control `perturbation`. What that job trains is of no use.

Each backward pass is narrowed to a few outputs, and the inputs that still get a gradient are those that influence
them. A forbidden input's gradient is exactly 0, in any precision and with dropout on. The job runs eagerly, fills
layers that start at zero with noise, sends gradients around batch norm, and fills new memory with NaN. It adds no
pass, so it works under any wrapper.
"""
