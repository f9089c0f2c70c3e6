//! What does not depend on a backend. `tindra-testsuite` has the cases that every backend runs.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tindra_interpreter::Interpreter;
use tindra_ir::{Builder, DType, Graph, Op, Tensor, TensorType};
use tindra_runtime::parallel::ParallelDevice;
use tindra_runtime::{Context, Error, Host, LoadOptions, LocalDevice, Network, RunOptions};

fn device() -> LocalDevice {
    LocalDevice::new("main", Arc::new(Interpreter::new()))
}

fn identity() -> tindra_ir::Result<Graph> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32))?;
    builder.output("y", x)?;
    builder.finish()
}

/// Each callback submits the next request, if its own was refused. The last one says so.
fn submit_in_turn(
    network: Network,
    context: Context,
    options: RunOptions,
    left: usize,
    done: mpsc::Sender<()>,
) {
    network
        .clone()
        .submit_with(context, &options.clone(), move |completion| {
            match (completion.result, left) {
                (Ok(()), _) => {}
                (Err(_), 0) => done.send(()).unwrap(),
                (Err(_), _) => submit_in_turn(network, completion.context, options, left - 1, done),
            }
        });
}

#[test]
fn a_chain_of_refused_requests_needs_no_stack() {
    for threads in [0, 1] {
        let host = Host::builder()
            .threads(threads)
            .device(device())
            .build()
            .unwrap();
        let network = host
            .add("main", identity().unwrap(), &LoadOptions::new())
            .unwrap();
        let without_inputs = (Context::new(), RunOptions::new());
        let overdue = (
            Context::from_iter([("x", Tensor::scalar(1f32))]),
            RunOptions::new().with_timeout(Duration::ZERO),
        );
        for (context, options) in [without_inputs, overdue] {
            let (done, finished) = mpsc::channel();
            submit_in_turn(network.clone(), context, options, 10_000, done);
            assert_eq!(finished.recv_timeout(Duration::from_secs(60)), Ok(()));
        }
    }
}

/// An `If` whose branches both give one constant of 4000 bytes.
fn nested_weights() -> tindra_ir::Result<Graph> {
    let mut body = Builder::new();
    let weights = body.constant(Tensor::zeros(DType::F32, &[1000])?)?;
    body.output("weights", weights)?;
    let (body, mut builder) = (body.finish()?, Builder::new());
    let condition = builder.input("condition", TensorType::scalar(DType::Bool))?;
    let y = builder.add(
        Op::If {
            then: body.clone().into(),
            otherwise: body.into(),
        },
        &[condition],
    )?;
    builder.output("y", y)?;
    builder.finish()
}

#[test]
fn weights_in_nested_graphs_are_reserved_once() {
    let roomy = Host::builder().threads(0).device(device()).build().unwrap();
    roomy
        .add("main", nested_weights().unwrap(), &LoadOptions::new())
        .unwrap();
    assert_eq!(roomy.statistics().devices[0].memory_reserved, 4000);

    let small = Host::builder()
        .threads(0)
        .device(device().with_memory(3999))
        .build()
        .unwrap();
    let compiled = ParallelDevice::new(&small, ["main"])
        .unwrap()
        .compile(nested_weights().unwrap(), &LoadOptions::new());
    assert!(
        matches!(
            compiled,
            Err(Error::OutOfMemory {
                needed: 4000,
                limit: 3999,
                ..
            })
        ),
        "{compiled:?}"
    );
}
