//! The faults that ONNX runtimes are prone to, each a test named after its id. Every model is run
//! on both backends, with rewriting on and off.

mod files;
mod guards;
mod harness;
mod operators;
mod rewrites;
mod variants;
mod writer;
