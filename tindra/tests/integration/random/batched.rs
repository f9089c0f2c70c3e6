//! Random graphs on a host that batches. Each caller must get its unbatched answer.

use std::sync::Arc;

use tindra::ir::Graph;
use tindra::runtime::{LocalDevice, Network, Pending};
use tindra::{Batching, Context, Cpu, DType, Host, LoadOptions, RunOptions, Tensor};
use tindra_testsuite::devices::Rigged;

use super::{Dice, agree, grower, recipe, seeds};

/// Inputs of a few rows, and of one of two lengths.
fn inputs(graph: &Graph, dice: &mut Dice) -> Context {
    let rows = dice.pick(&[1, 1, 1, 2, 3]);
    let length = dice.pick(&[5, 5, 5, 8]);
    let mut context = Context::new();
    for port in graph.signature().inputs() {
        let size = |dim: &tindra::ir::Dim| {
            let size =
                dim.substitute(&|x| Some(if x.name()? == "b" { rows } else { length }.into()));
            size.size().unwrap_or(0)
        };
        let shape: Vec<usize> = port.ty().shape().unwrap().iter().map(size).collect();
        let tensor = if port.ty().dtype() == DType::Bool {
            let flags = (0..shape.iter().product()).map(|_| dice.chance(60));
            Tensor::from_vec(&shape, flags.collect()).unwrap()
        } else {
            dice.tensor(&shape, 2.0)
        };
        context.set_input(port.name(), tensor);
    }
    context
}

fn submit(network: &Network, context: &Context) -> Pending {
    network.submit(context.clone(), &RunOptions::new())
}

#[test]
fn batched_requests_get_their_unbatched_answers() {
    let local = LocalDevice::new("cpu", Arc::new(Cpu::new()));
    let device = Arc::new(Rigged::new(Arc::new(local)));
    let host = Host::builder().threads(0).devices([device.clone() as _]);
    let host = host.build().unwrap();
    let options = LoadOptions::new()
        .with_batching(Batching::proved())
        .with_rewrite(|graph| Ok(tindra::optimize(graph)));

    let mut batched = 0;
    let seeds = seeds(200);
    for seed in seeds.clone() {
        let graph = grower::grow(&recipe(seed));
        if graph.check_independent_rows().is_err() {
            continue;
        }
        let network = host.add("main", graph.clone(), &options).unwrap();
        let mut dice = Dice::new(!seed);
        let requests: Vec<Context> = (0..12).map(|_| inputs(&graph, &mut dice)).collect();
        let alone = Vec::from_iter(requests.iter().map(|x| submit(&network, x).wait()));

        let runs_before = host.statistics().total.runs();
        device.runs().close();
        let together = Vec::from_iter(requests.iter().map(|x| submit(&network, x)));
        device.runs().open();
        batched += usize::from(host.statistics().total.runs() - runs_before < 12);
        for (alone, together) in alone
            .into_iter()
            .zip(together.into_iter().map(Pending::wait))
        {
            assert_eq!(alone.result, together.result, "seed {seed}\n{graph}");
            for ((name, a), (_, b)) in alone.context.outputs().zip(together.context.outputs()) {
                let agreement = agree(a.tensor().unwrap(), b.tensor().unwrap());
                assert_eq!(agreement, Ok(()), "seed {seed}: output {name}\n{graph}");
            }
        }
        host.remove("main").unwrap();
    }
    assert!(batched > seeds.count() / 10, "only {batched} were batched");
}
