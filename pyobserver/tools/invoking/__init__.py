"""How the gate calls a policy, a confirmation and a tool."""
