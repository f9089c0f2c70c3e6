//! Pools.

use tindra_ir::DType::{self, BF16, I16, I32, I64, U16, U32, U64};
use tindra_ir::op::family::Pooling;
use tindra_ir::op::{Pool, PoolOp};

use super::IrNode;
use super::convolution::{is_dilated, overhung_pads, with_window};
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::export::support::Support;
use crate::export::writer::Wire;

pub fn spell<'a>(n: &IrNode<'a>, op: Pooling<'_>) -> Result<Draft<'a>> {
    Ok(match op {
        Pooling::Pool(attributes) => pool(n, attributes)?,
        // The indices are the second output of `MaxPool`.
        Pooling::ArgMaxPool {
            pool: attributes,
            column_major,
        } => pool(n, attributes)?
            .flag("storage_order", column_major)
            .skipping_an_output(),
    })
}

pub fn support(op_type: &str, dtype: DType) -> Option<Support> {
    Some(match (op_type, dtype) {
        ("MaxPool" | "AveragePool" | "GlobalAveragePool" | "LpPool", BF16) => Support::Since(22),
        ("MaxPool", I16 | U16 | I32 | U32 | I64 | U64) => Support::Never,
        _ => return None,
    })
}

fn pool<'a>(n: &IrNode<'a>, pool: &Pool) -> Result<Draft<'a>> {
    let [x] = n.wires();
    Ok(match pool.op {
        PoolOp::Max => pool_node(n, "MaxPool", x, pool)?,
        PoolOp::Average => average(n, x, pool)?,
        PoolOp::AverageWithPadding => average(n, x, pool)?.flag("count_include_pad", true),
        PoolOp::Sum if overhung_pads(&pool.window).is_none() => {
            let taps = pool.kernel.iter().map(|&taps| taps as f64).product();
            let mean = average(n, x, pool)?.flag("count_include_pad", true).add();
            n.with_number("Mul", mean, taps)
        }
        // An overhanging window has fewer taps, so the positive and the negative elements are
        // summed as two L1 norms.
        PoolOp::Sum => {
            let sum_of_positives = |x: Wire| -> Result<Wire> {
                let norm = pool_node(n, "LpPool", n.apply("Relu", &[x]), pool)?;
                Ok(norm.int("p", 1).since(18).add())
            };
            let positive = sum_of_positives(x)?;
            let negative = sum_of_positives(n.apply("Neg", &[x]))?;
            n.node("Sub", &[positive, negative])
        }
        other => return Err(unknown(other)),
    })
}

fn average<'a>(n: &IrNode<'a>, x: Wire, pool: &Pool) -> Result<Draft<'a>> {
    let draft = pool_node(n, "AveragePool", x, pool)?;
    Ok(draft.when(is_dilated(&pool.window), |draft| draft.since(19)))
}

fn pool_node<'a>(n: &IrNode<'a>, op_type: &str, x: Wire, pool: &Pool) -> Result<Draft<'a>> {
    let draft = n
        .node(op_type, &[x])
        .counts("kernel_shape", &pool.kernel)
        // Older opsets also count a last window that starts after the image.
        .when(may_start_after_image(pool), |draft| draft.since(22));
    with_window(draft, &pool.window)
}

fn may_start_after_image(pool: &Pool) -> bool {
    let Some(pads) = overhung_pads(&pool.window) else {
        return false;
    };
    pool.kernel.iter().enumerate().any(|(axis, taps)| {
        let (_, after) = pads.get(axis).copied().unwrap_or_default();
        let span = (taps - 1) * pool.window.dilation(axis) + 1;
        after + pool.window.stride(axis) > span
    })
}
