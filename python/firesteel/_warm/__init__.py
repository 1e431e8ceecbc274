"""Saves what Dynamo makes of a frame, and restores it in place of running Dynamo."""
