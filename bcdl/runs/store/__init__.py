"""Job folders: their records, their locks, and how results replace earlier ones."""
