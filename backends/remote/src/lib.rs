//! A device across gRPC: the client and the worker.
#![forbid(unsafe_code)]
