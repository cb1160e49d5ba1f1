"""The model, its starting weights, and how a rank builds its part of it."""
