"""One ml-collections config for each experiment."""
