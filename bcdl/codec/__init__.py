"""The `.bcdl` file: its versions and its entropy coders. No torch."""
