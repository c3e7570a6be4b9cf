"""GLM-5.2 with few layers and random weights, stored as the published checkpoints are."""
