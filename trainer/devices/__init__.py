"""Which devices and workers train, and the strategy that joins them."""

from trainer.devices.group import Devices
from trainer.devices.setup import select

__all__ = ["Devices", "select"]
