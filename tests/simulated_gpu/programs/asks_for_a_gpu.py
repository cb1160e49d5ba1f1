"""A library that looks for a GPU once, as it is imported."""

import torch

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
