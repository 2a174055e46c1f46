"""Getting batches to each replica's device, and keeping the position in the data."""

from trainer.data.batches import Arrays, Batches
from trainer.devices import Devices
from trainer.feeds.arrays import ArrayFeed, fits_on_device, streamed
from trainer.feeds.feed import Feed, Position
from trainer.feeds.stream import StreamFeed

__all__ = ["ArrayFeed", "Feed", "Position", "StreamFeed", "feed_for"]


def feed_for(batches: Batches, devices: Devices, seed: int = 0) -> Feed:
    if not isinstance(batches, Arrays):
        return StreamFeed(batches, devices, seed)
    if fits_on_device(batches, devices) and not batches.user_sharded:
        return ArrayFeed(batches, devices, seed)
    return StreamFeed(streamed(batches, devices, seed), devices, seed, arrays=batches.tensors)
