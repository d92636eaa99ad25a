"""Column statistics, scaling, label encoding and voting, on the host or on a device.

The local and the Dask estimators both call these functions, so their results have the same bits.
"""
