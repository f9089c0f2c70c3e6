//! Tests of the interpreter, and of the type rules and rewrites against it.

mod device;
mod edges;
mod random;
mod rows;
