"""The built-in Llama trainer. Its config and validation do not import torch."""
