"""Which devices and workers train, and the strategy that joins them."""

from trainer.devices.group import HOST, Devices, on_host, short_name
from trainer.devices.setup import select

__all__ = ["HOST", "Devices", "on_host", "select", "short_name"]
