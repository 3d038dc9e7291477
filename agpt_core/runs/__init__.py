"""The store, the queue and its workers, comparisons and exports."""
