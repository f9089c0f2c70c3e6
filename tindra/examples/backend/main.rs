//! Runs a model on a backend of our own, with the CPU backend taking the operators that it lacks,
//! and compares the result with the CPU's alone.
//!
//! `cargo run -p tindra --example backend [MODEL.onnx]`

mod tiny;

use std::error::Error;

use tindra::ir::Port;
use tindra::{Cpu, DType, Model, Tensor};

const DIGITS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../examples/digits/digits.onnx"
);

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).unwrap_or(DIGITS.into());
    // Each node goes to the first backend that supports it.
    let mixed = Model::builder()
        .backend(tiny::Tiny)
        .backend(Cpu::new())
        .load(&path)?;
    for partition in mixed.network().partitions()? {
        println!(
            "{} runs on {}",
            partition.outline.name(),
            partition.outline.backend()
        );
    }

    let mut inputs = Vec::new();
    for port in mixed.inputs() {
        inputs.push((port.name(), sample_input(port)?));
    }
    let actual = mixed.run(inputs.clone())?;
    let expected = Model::load(&path)?.run(inputs)?;
    for (name, value) in actual.iter() {
        let difference = max_difference(value.tensor()?, expected.get(name)?)?;
        println!("{name:?} differs from the CPU's by at most {difference:.1e}");
    }
    Ok(())
}

/// Numbers from 0 to 1 for an `f32` input, and zeros for any other. Free axes get the size 1.
fn sample_input(port: &Port) -> tindra::Result<Tensor> {
    let dims = port.ty().shape().unwrap_or_default();
    let shape: Vec<_> = dims.iter().map(|dim| dim.size().unwrap_or(1)).collect();
    let mut tensor = Tensor::zeros(port.ty().dtype(), &shape)?;
    if tensor.dtype() == DType::F32 {
        for (index, x) in tensor.as_mut_slice::<f32>()?.iter_mut().enumerate() {
            *x = (index as f32).sin().abs();
        }
    }
    Ok(tensor)
}

fn max_difference(a: &Tensor, b: &Tensor) -> tindra::Result<f64> {
    let pairs = a.to_floats()?.into_iter().zip(b.to_floats()?);
    let differences = pairs.map(|(a, b)| (a - b).abs());
    Ok(differences.max_by(f64::total_cmp).unwrap_or(0.0))
}
