//! Seeded property tests: each kernel, on each instruction set, against the interpreter, over
//! awkward sizes.

mod attention;
mod blocked;
mod caches;
mod computed;
mod convolution;
mod corners;
mod elementwise;
mod enlarging;
mod forest;
mod harness;
mod indexing;
mod joining;
mod limits;
mod long_rows;
mod movement;
mod products;
mod quantized;
mod recurrent;
mod rows;
mod runs;
mod sampling;
#[cfg(sanitized)]
mod sanitizer;
mod selection;
mod shortcuts;
mod wide_types;
