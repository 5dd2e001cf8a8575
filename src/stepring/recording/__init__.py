"""All that runs in the training process. Private."""
