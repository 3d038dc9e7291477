"""The queue: a supervisor that schedules runs, and the workers that execute them."""
