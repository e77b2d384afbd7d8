"""Views for the terminal, the browser and notebooks."""
