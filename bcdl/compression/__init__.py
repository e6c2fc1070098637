"""From a trained model to a file. Start reading at `pipeline.py`."""
