"""`api.OnlinePipeline`: the engine and its learning loop in the caller's own process."""
