"""Input partitions to batches: polling, merging, repartitioning and shard ownership."""
