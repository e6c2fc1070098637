"""The heads, units and channels of any torch module: finding them, and removing them."""
