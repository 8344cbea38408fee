"""The whole protocol in stock Paddle ops, batched, and only those that Kunlunxin's XPU3 has too.

Integers stay on the host, where NumPy does the bookkeeping, so no op waits to learn a size.
"""

from .adapter import PortableBackend

__all__ = ["PortableBackend"]
