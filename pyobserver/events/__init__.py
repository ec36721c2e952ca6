"""The events: their kinds, their contexts and their JSON form."""
