"""Results in IPython and Jupyter. Nothing here is imported until one is shown."""
