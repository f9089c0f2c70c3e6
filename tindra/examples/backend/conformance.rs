//! The conformance suite on the example backend: `cargo test -p tindra --test example_backend`.

mod tiny;

fn main() -> std::process::ExitCode {
    let suite = tindra_testsuite::Suite::for_backend(tiny::Tiny)
        .with_gap("operators::*", "no kernel")
        .with_gap("shapes::*", "no kernel");
    let operators =
        ["Identity", "Neg", "Relu", "Add", "Pow"].map(|operator| format!("*::{operator}::f32::*"));
    let products = ["plain", "transposed"].map(|variant| format!("*::MatMul::f32::{variant}"));
    operators
        .iter()
        .chain(&products)
        .fold(suite, |suite, cases| suite.with_native(cases))
        .run()
}
