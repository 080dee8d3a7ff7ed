"""The cloud and the edge, with their routes for jobs."""

from functools import partial

from tierfed.deploy.jobs import cloud_routes, edge_routes
from tierfed.deploy.members import serving

cloud_server = partial(
    serving.cloud_server, extensions=[cloud_routes.ROUTES], edge_extensions=[edge_routes.ROUTES]
)
edge_server = partial(serving.edge_server, extensions=[edge_routes.ROUTES])
