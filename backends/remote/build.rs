//! Generates the messages and services of the protocol.

fn main() {}
