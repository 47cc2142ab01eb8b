"""The places where caches are saved off the device: host memory, a disk, and an object store."""
