"""Users' rows on their way in and out, and the jobs that ask a model about them."""
