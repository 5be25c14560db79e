"""The agent for hypervisors that have their own switch, and are run through an API."""
