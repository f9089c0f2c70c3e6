//! The `com.microsoft` operators that ONNX Runtime's optimiser and quantizers write.

pub mod attention;
pub mod fused;
pub mod quantized;

use crate::error::{Result, unsupported};
use crate::import::Node;

const DOMAIN: &str = "com.microsoft";

/// These operators gain options without a new version, so a node that uses any beyond those lowered
/// is refused.
fn refuse_beyond(n: &Node<'_, '_>, inputs: usize, outputs: usize, flags: &[&str]) -> Result<()> {
    if let Some(flag) = flags.iter().find(|flag| n.flag(flag, false)) {
        return Err(unsupported!("attribute {flag:?}"));
    }
    match (n.input_count() > inputs, n.wants_from(outputs)) {
        (true, _) => Err(unsupported!("input {}", n.input_count() - 1)),
        (_, true) => Err(unsupported!("more than {outputs} outputs")),
        _ => Ok(()),
    }
}
