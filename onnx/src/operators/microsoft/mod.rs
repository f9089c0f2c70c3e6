//! The `com.microsoft` operators that ONNX Runtime's optimiser and quantizers write.

pub mod attention;
pub mod fused;
pub mod quantized;

use crate::error::{Result, unsupported};
use crate::import::Node;

const DOMAIN: &str = "com.microsoft";

/// Refuses a node that has more than so many inputs or outputs, or that sets one of `flags`. These
/// operators gain options without a new version, and ignoring one would give wrong results.
fn refuse_beyond(n: &Node<'_, '_>, inputs: usize, outputs: usize, flags: &[&str]) -> Result<()> {
    if let Some(flag) = flags.iter().find(|flag| n.flag(flag, false)) {
        return Err(unsupported!("attribute {flag:?}"));
    }
    if n.input_count() > inputs {
        return Err(unsupported!("input {}", n.input_count() - 1));
    }
    if n.uses_outputs_from(outputs) {
        return Err(unsupported!("more than {outputs} outputs"));
    }
    Ok(())
}
