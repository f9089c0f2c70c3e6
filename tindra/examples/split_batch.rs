//! Splits a batch of images over workers with the parallel device, and sums the results across
//! them.
//!
//! ```sh
//! cargo run -p tindra --features remote --example split_batch -- 127.0.0.1:7101 127.0.0.1:7102
//! ```
//!
//! Without addresses, it starts two workers in its own process.

use std::sync::Arc;

use tindra::ir::op::ReduceOp;
use tindra::ir::{Builder, Dim, TensorType};
use tindra::remote::{Connector, Worker};
use tindra::runtime::LocalDevice;
use tindra::runtime::parallel::ParallelDevice;
use tindra::{Cpu, DType, Host, LoadOptions, Tensor};

const DIGITS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../examples/digits/digits.onnx"
);
const IMAGES_EACH: usize = 3;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut addresses, mut own_workers): (Vec<String>, _) =
        (std::env::args().skip(1).collect(), Vec::new());
    if addresses.is_empty() {
        for _ in 0..2 {
            let device = LocalDevice::new("cpu", Arc::new(Cpu::new()));
            let worker = Worker::builder()
                .threads(1)
                .device(device)
                .listen("127.0.0.1:0")?;
            addresses.push(worker.address().to_string());
            own_workers.push(worker);
        }
    }
    let mut builder = Host::builder();
    for address in &addresses {
        builder = builder.device(Connector::new().device(address)?.with_name(address));
    }
    let parallel = ParallelDevice::new(&builder.build()?, &addresses)?;

    let options = LoadOptions::new();
    let classify = parallel.compile(tindra::optimize(tindra::onnx::load(DIGITS)?), &options)?;
    let count = parallel.compile(column_sums()?, &options)?;

    // Vertical strokes on 8 by 8 pixels, each a column further to the right.
    let stroke = |image: usize| {
        (0..64).map(move |pixel| f32::from((1..3).contains(&((pixel + 64 - image) % 8))))
    };
    let batch: Vec<f32> = (0..IMAGES_EACH * addresses.len())
        .flat_map(|image| stroke(image % 8))
        .collect();
    let shares = batch
        .chunks(IMAGES_EACH * 64)
        .map(|share| Tensor::from_vec(&[IMAGES_EACH, 1, 8, 8], share.to_vec()));

    // These calls only queue work, and the tensors stay on the workers until they are unpacked.
    let images = parallel.pack(shares.collect::<Result<Vec<_>, _>>()?)?;
    let outputs = classify.run([&images])?;
    let (digits, probabilities) = (&outputs[0], &outputs[1]);
    let counts = parallel.sum(&count.run([probabilities])?[0])?;

    for (address, share) in addresses.iter().zip(parallel.unpack(digits)?) {
        println!("{address} read {:?}", share.as_slice::<i64>()?);
    }
    println!(
        "expected count of each digit in the batch: {:.1?}",
        parallel.unpack(&counts)?[0].as_slice::<f32>()?
    );
    Ok(())
}

fn column_sums() -> tindra::ir::Result<tindra::ir::Graph> {
    let mut builder = Builder::new();
    let rows = builder.input(
        "rows",
        TensorType::new(DType::F32, [Dim::symbol("batch"), 10.into()]),
    )?;
    let sums = builder.reduce(ReduceOp::Sum, rows, &[0], false)?;
    builder.output("sums", sums)?;
    builder.finish()
}
