//! Tests that need particular backends or devices, and so are not cases of the suite.
#![cfg(not(loom))]

mod broken;
mod parallel;
mod routes;
mod spans;
