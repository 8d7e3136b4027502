"""Results as offline pages, and for trackers."""
