//! Profiles a graph on samples and rewrites it to int8.
#![forbid(unsafe_code)]
