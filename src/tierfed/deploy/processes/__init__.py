"""`--engine processes`: a real cloud, edges and devices on loopback, for one job."""
