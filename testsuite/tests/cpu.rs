//! The whole suite, on the CPU backend.

use tindra_testsuite::Suite;

/// What common networks spend their time in. The rest may go to the interpreter.
const NATIVE: &str = "\
    Add Sub Mul Div Pow Min Max Where Relu Clip Exp Log Sqrt Erf Tanh Sigmoid Silu Gelu GeluTanh \
    HardSwish HardSigmoid Reshape Transpose Expand Slice Concat Gather ReduceSum ReduceMean \
    ReduceMax MatMul Conv MaxPool AveragePool Softmax LayerNorm RmsNorm Attention \
    DynamicQuantize";

fn main() -> std::process::ExitCode {
    let suite = Suite::for_backend(tindra_cpu::Cpu::new())
        .with_fallback("operators::*")
        .with_fallback("shapes::*");
    let native = NATIVE.split_whitespace().fold(suite, |suite, name| {
        suite.with_native(&format!("*::{name}::f32::*"))
    });
    native
        .with_native("*::MatMulInteger::*")
        .with_fallback("*::Conv::f32::volume")
        .run()
}
