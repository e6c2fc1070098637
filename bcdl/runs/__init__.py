"""Jobs in their folders: config in, files out. Nothing here knows Hydra."""
