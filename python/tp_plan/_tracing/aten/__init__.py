"""How each operator of ATen becomes nodes. Importing this registers all of them."""

from tp_plan._tracing.aten import arithmetic, layers, losses, views, windows

__all__ = ["arithmetic", "layers", "losses", "views", "windows"]
