"""Arithmetic about space, shared by the live storage and the planner. It does no I/O.

`room` says how much a storage may occupy, `footprint` how much it does, and `forecast` how much a
full ring will need. `verdict` compares them. A new limit on space is a term in `room.room_for`.
"""
