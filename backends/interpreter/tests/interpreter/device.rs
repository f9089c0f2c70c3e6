//! The interpreter on a `LocalDevice`.

use std::sync::Arc;

use tindra_backend::device::{Device, LocalDevice};
use tindra_backend::{Backend, CompileOptions, Result};
use tindra_interpreter::Interpreter;
use tindra_ir::op::UnaryOp;
use tindra_ir::{Builder, DType, Dim, Tensor, TensorType};

#[test]
fn weights_count_once_though_sizes_are_symbolic() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input(
        "x",
        TensorType::new(DType::F32, [Dim::symbol("batch"), 10.into()]),
    )?;
    let weights = builder.constant(Tensor::zeros(DType::F32, &[10, 100])?)?;
    let product = builder.matmul(x, weights)?;
    let y = builder.unary(UnaryOp::Relu, product)?;
    builder.output("y", y)?;
    let program = Interpreter::new().compile(builder.finish()?, &CompileOptions::default())?;

    let device = LocalDevice::new("local", Arc::new(Interpreter::new()));
    let replicas = [device.load(&program)?, device.load(&program)?];
    assert_eq!(device.memory_in_use(), 4000);
    drop(replicas);
    assert_eq!(device.memory_in_use(), 0);
    Ok(())
}
