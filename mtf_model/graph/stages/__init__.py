"""Pipeline parallelism: cuts a training step's graph into the programs of its stages."""
