//! Tests that need particular backends or devices, and so are not cases of the suite.
#![cfg(not(loom))]

mod batching;
mod broken;
mod parallel;
mod routes;
mod spans;
