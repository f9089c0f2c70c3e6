//! The whole suite, on an asynchronous, fixed-shape device whose memory the host cannot touch.

use std::sync::Arc;

use tindra_interpreter::Interpreter;
use tindra_testsuite::Suite;
use tindra_testsuite::devices::Accelerator;

const WHY: &str = "the result's shape depends on data";

fn main() -> std::process::ExitCode {
    Suite::for_device(|name| Accelerator::new(name, Arc::new(Interpreter::new())))
        .gap("*::NonZero::*", WHY)
        .gap("*::Unique::*", WHY)
        .gap("*::NonMaxSuppression::*", WHY)
        .gap("*::by_data", WHY)
        .gap("*Sequence*", "it holds only tensors")
        .gap("*::Optional*", "it holds only tensors")
        .run()
}
