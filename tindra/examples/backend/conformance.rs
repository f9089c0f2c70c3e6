//! The conformance suite on the example backend: `cargo test -p tindra --test example_backend`.

mod tiny;

fn main() -> std::process::ExitCode {
    // The last declaration that matches a case holds, so the exceptions follow the general gaps.
    let mut suite = tindra_testsuite::Suite::for_backend(tiny::Tiny)
        .with_gap("operators::*", "no kernel")
        .with_gap("shapes::*", "no kernel");
    for operator in ["Identity", "Neg", "Relu", "Add", "Pow"] {
        suite = suite.with_native(&format!("*::{operator}::f32::*"));
    }
    for variant in ["plain", "transposed"] {
        suite = suite.with_native(&format!("*::MatMul::f32::{variant}"));
    }
    suite.run()
}
