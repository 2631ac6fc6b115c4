"""RoMeRL and MemRL: lessons from earlier tasks, ranked by a learned value."""
