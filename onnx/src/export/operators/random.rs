//! Random tensors.

use tindra_ir::DType;
use tindra_ir::op::{Distribution, Random};

use super::IrNode;
use crate::error::{Result, unknown};
use crate::export::draft::Draft;
use crate::file::element_code;

pub fn spell<'a>(n: &IrNode<'a>, random: &Random) -> Result<Draft<'a>> {
    let [shape] = n.positions();
    let op_type = match random.distribution {
        Distribution::Uniform => "RandomUniformLike",
        Distribution::Normal => "RandomNormalLike",
        other => return Err(unknown(other)),
    };
    // ONNX takes a computed shape only as that of another tensor.
    let like = n
        .node("ConstantOfShape", &[n.list(shape)])
        .giving(DType::F32)
        .add();
    let mut draft = n
        .node(op_type, &[like])
        .int("dtype", element_code(random.dtype).into());
    if let Some(seed) = random.seed {
        draft = draft.float("seed", seed);
    }
    Ok(draft)
}
