"""Episodes in which the actor calls users' tools."""
