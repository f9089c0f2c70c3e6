//! Values really take the routes that the host counts: the devices count their own copies.

use std::sync::Arc;

use tindra_interpreter::Interpreter;
use tindra_ir::op::BinaryOp;
use tindra_ir::{Bindings, Builder, DType, Dim, Graph, Symbol, Tensor, TensorType};
use tindra_runtime::{
    Config, Context, Device, Error, Host, LoadOptions, LocalDevice, Mode, PartitionConfig,
    RunOptions,
};
use tindra_testsuite::devices::Accelerator;

/// Four doublings of `x[n]`, named `0` to `3`. The last is an output, and optionally the first too.
fn doublings(exposes_first: bool) -> Graph {
    let mut builder = Builder::new();
    let mut x = builder
        .input("x", TensorType::new(DType::F32, [Dim::symbol("n")]))
        .unwrap();
    for name in ["0", "1", "2", "3"] {
        x = builder.binary(BinaryOp::Add, x, x).unwrap();
        builder.name_value(x, name);
        if name == "3" || (name == "0" && exposes_first) {
            builder.output(name, x).unwrap();
        }
    }
    builder.finish().unwrap()
}

fn accelerator(name: &str) -> Accelerator {
    Accelerator::new(name, Arc::new(Interpreter::new()))
}

fn for_length(n: usize) -> LoadOptions {
    let mut sizes = Bindings::new();
    sizes.set(&Symbol::named("n"), n).unwrap();
    LoadOptions::new().with_sizes(sizes)
}

fn ones(n: usize) -> Context {
    Context::from_iter([("x", Tensor::vector(vec![1f32; n]))])
}

/// The uploads, downloads and peer copies of one request, cut over three accelerators as 0, 1, 1,
/// 2.
fn traffic(graph: Graph, peer: bool, resident: bool) -> [usize; 3] {
    let devices = ["a", "b", "c"].map(|name| Arc::new(accelerator(name)));
    let host = Host::builder()
        .devices(
            devices
                .iter()
                .map(|device| device.clone() as Arc<dyn Device>),
        )
        .build()
        .unwrap();
    let partition = |(at, device): (usize, usize)| {
        PartitionConfig::new(&at.to_string()).with_logical_devices([device])
    };
    let config = Config::new([0, 1, 1, 2].into_iter().enumerate().map(partition));
    let config = (0..4).fold(config, |config, at| config.with_node(&at.to_string(), at));
    let options = for_length(2)
        .with_partitioning(Mode::Configured(config))
        .with_peer_transfers(peer)
        .with_resident_transfers(resident);

    let mut context = ones(2);
    host.add("main", graph, &options)
        .unwrap()
        .run(&mut context, &RunOptions::new())
        .unwrap();
    for (name, value) in context.outputs() {
        assert_eq!(
            value,
            &Tensor::vector(vec![if name == "0" { 2f32 } else { 16.0 }; 2]).into()
        );
    }
    let each = devices.iter().map(|device| device.traffic());
    each.fold([0; 3], |[up, down, across], one| {
        [
            up + one.uploads,
            down + one.downloads,
            across + one.from_peers,
        ]
    })
}

#[test]
fn each_mode_spares_the_host_its_copies() {
    assert_eq!(traffic(doublings(false), false, false), [4, 4, 0]);
    assert_eq!(traffic(doublings(false), false, true), [3, 3, 0]);
    assert_eq!(traffic(doublings(false), true, false), [2, 2, 2]);
    assert_eq!(traffic(doublings(false), true, true), [1, 1, 2]);
}

#[test]
fn an_output_that_a_peer_reads_is_also_downloaded() {
    assert_eq!(traffic(doublings(true), true, true), [1, 2, 2]);
}

#[test]
fn a_fixed_shape_device_takes_only_the_sizes_that_it_was_loaded_for() {
    let host = Host::builder().device(accelerator("card")).build().unwrap();
    let network = host.add("main", doublings(false), &for_length(2)).unwrap();
    let smaller = network.run(&mut ones(1), &RunOptions::new()).unwrap_err();
    assert_eq!(
        smaller.to_string(),
        "input \"x\" has n = 1, but the model was compiled for exactly 2"
    );
    let unsized_load = host.add("other", doublings(false), &LoadOptions::new());
    let reason = "the size of n is not known";
    assert!(matches!(unsized_load, Err(Error::Unsupported(why)) if why.contains(reason)));
}

#[test]
fn nodes_of_unknown_size_go_past_a_fixed_shape_device() {
    let general = LocalDevice::new("general", Arc::new(Interpreter::new()));
    let host = Host::builder()
        .device(accelerator("card"))
        .device(general)
        .build()
        .unwrap();
    for (name, options, device) in [
        ("sized", for_length(2), "card"),
        ("unsized", LoadOptions::new(), "general"),
    ] {
        assert_eq!(
            host.add(name, doublings(false), &options)
                .unwrap()
                .partitions()
                .unwrap()[0]
                .devices,
            [device]
        );
    }
}
