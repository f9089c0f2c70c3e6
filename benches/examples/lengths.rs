//! What a new shape costs: times a text encoder on lengths that change with each request, and on
//! the same lengths when each follows a request of its own size.
//!
//! `cargo run --release --example lengths -- MODEL.onnx`

use std::error::Error;
use std::time::Instant;

use tindra::{Context, Model, RunOptions, Tensor};

const ROUNDS: usize = 7;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args()
        .nth(1)
        .ok_or("give a model whose inputs are all i64[batch, sequence]")?;
    let model = Model::builder().threads(1).load(path)?;
    let mut context = Context::new();
    let mut time = |length: usize| -> Result<f64, Box<dyn Error>> {
        for port in model.inputs() {
            context.set_input(
                port.name(),
                Tensor::from_vec(&[1, length], vec![1i64; length])?,
            );
        }
        let start = Instant::now();
        model.run_with(&mut context, &RunOptions::new())?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    // The even lengths from 4 to 64, in a scattered order.
    let lengths: Vec<usize> = (0..31).map(|k| 4 + 2 * (k * 13 % 31)).collect();
    let mut best = vec![[f64::INFINITY; 2]; lengths.len()];
    for _ in 0..ROUNDS {
        for (&length, [changed, repeated]) in lengths.iter().zip(&mut best) {
            *changed = changed.min(time(length)?);
            *repeated = repeated.min(time(length)?);
        }
    }
    let [changed, repeated] =
        [0, 1].map(|k| best.iter().map(|times| times[k]).sum::<f64>() / lengths.len() as f64);
    println!(
        "changing: {changed:.3} ms, repeated: {repeated:.3} ms, ratio {:.3}",
        changed / repeated
    );
    Ok(())
}
