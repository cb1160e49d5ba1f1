"""A library that looks for a GPU once, as it is imported."""

import torch

HAS_GPU = torch.cuda.is_available()
