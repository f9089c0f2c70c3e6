//! Runs a model on a backend of our own, with the CPU backend taking the operators that it lacks,
//! and compares the result with the CPU's alone.
//!
//! `cargo run -p tindra --example backend [MODEL.onnx]`

mod tiny;

use std::error::Error;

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
        let shape: Vec<_> = port
            .ty()
            .shape()
            .unwrap_or_default()
            .iter()
            .map(|dim| dim.size().unwrap_or(1))
            .collect();
        let mut tensor = Tensor::zeros(port.ty().dtype(), &shape)?;
        if tensor.dtype() == DType::F32 {
            tensor
                .as_mut_slice()?
                .iter_mut()
                .zip(0..)
                .for_each(|(x, at)| *x = (at as f32).sin().abs());
        }
        inputs.push((port.name(), tensor));
    }
    let (ours, theirs) = (mixed.run(inputs.clone())?, Model::load(&path)?.run(inputs)?);
    for (name, value) in ours.iter() {
        let pairs = value
            .tensor()?
            .to_floats()?
            .into_iter()
            .zip(theirs.get(name)?.to_floats()?);
        let difference = pairs
            .map(|(ours, theirs)| (ours - theirs).abs())
            .max_by(f64::total_cmp)
            .unwrap_or(0.0);
        println!("{name:?} differs from the CPU's by at most {difference:.1e}");
    }
    Ok(())
}
