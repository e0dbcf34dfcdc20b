"""What flows through a pipeline: values, blocks of them, failures and chunks."""
