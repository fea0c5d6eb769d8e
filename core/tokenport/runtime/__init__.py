"""The resources of the process: the disk cache, cores, threads and memory."""
