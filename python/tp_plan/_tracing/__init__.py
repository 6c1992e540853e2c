"""Turns a PyTorch module into a graph. docs/architecture.md describes the steps."""
