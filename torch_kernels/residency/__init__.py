"""A cache's rows on the host, and a hot cache of some of them on the device."""
