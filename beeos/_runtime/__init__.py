"""What any threaded library needs: threads, scheduling, signals and forks. It knows no Cloud."""
