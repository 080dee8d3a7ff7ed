"""The cloud or an edge as a function: any instance takes any request, and may be killed after it."""
