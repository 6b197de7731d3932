"""From a PyTorch model to IR: capture, import and decomposition."""
