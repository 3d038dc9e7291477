"""Runs on a Dask cluster, with no shared disk.

A local relay submits one Dask task for each run, and writes its reports to the store. The task
starts a remote worker process, which runs the usual pipeline on copies of the run's inputs.
"""
