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
const SIDE: usize = 8;
const PIXELS: usize = SIDE * SIDE;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut addresses: Vec<String> = std::env::args().skip(1).collect();
    // A worker serves only until it is dropped.
    let mut own_workers = Vec::new();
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

    // Each worker is a device of one host, and the parallel device drives them all as one.
    let mut builder = Host::builder();
    for address in &addresses {
        builder = builder.device(Connector::new().device(address)?.with_name(address));
    }
    let parallel = ParallelDevice::new(&builder.build()?, &addresses)?;

    let options = LoadOptions::new();
    let classifier = tindra::optimize(tindra::onnx::load(DIGITS)?);
    let classify = parallel.compile(classifier, &options)?;
    let count = parallel.compile(column_sums()?, &options)?;

    // Each worker gets its own share of the batch.
    let mut shares = Vec::new();
    for worker in 0..addresses.len() {
        let first = worker * IMAGES_EACH;
        let pixels: Vec<f32> = (first..first + IMAGES_EACH).flat_map(stroke).collect();
        shares.push(Tensor::from_vec(&[IMAGES_EACH, 1, SIDE, SIDE], pixels)?);
    }

    // These calls only queue work, and the tensors stay on the workers until they are unpacked.
    let images = parallel.pack(shares)?;
    let outputs = classify.run([&images])?;
    let digits = &outputs[0];
    let probabilities = &outputs[1];
    let counts_by_worker = count.run([probabilities])?;
    let counts = parallel.sum(&counts_by_worker[0])?;

    for (address, share) in addresses.iter().zip(parallel.unpack(digits)?) {
        println!("{address} read {:?}", share.as_slice::<i64>()?);
    }
    println!(
        "expected count of each digit in the batch: {:.1?}",
        parallel.unpack(&counts)?[0].as_slice::<f32>()?
    );
    Ok(())
}

/// An image of a vertical stroke two pixels wide, a column further to the right for each `image`.
fn stroke(image: usize) -> impl Iterator<Item = f32> {
    let columns = [(image + 1) % SIDE, (image + 2) % SIDE];
    (0..PIXELS).map(move |pixel| f32::from(columns.contains(&(pixel % SIDE))))
}

/// A graph that sums each digit's probability over a batch.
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
