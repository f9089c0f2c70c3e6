//! Prints how much memory the memory-aware order saves on randomly wired networks.
//!
//! Each network has three stages of halving tensor size. A stage is a Watts-Strogatz graph (a ring
//! in which each node joins its four nearest, with three edges in four rewired at random), directed
//! from low index to high.
//!
//! `cargo run --release -p tindra-scheduler --example wired`

use tindra_scheduler::{DataId, Dataflow, Error, Strategy};

const NETWORKS: u64 = 20;

fn stage(
    flow: &mut Dataflow,
    input: DataId,
    nodes: usize,
    bytes: usize,
    below: &mut impl FnMut(usize) -> usize,
) -> DataId {
    let results: Vec<DataId> = (0..nodes).map(|_| flow.data(bytes)).collect();
    let (mut operands, mut is_read) = (vec![Vec::new(); nodes], vec![false; nodes]);
    for (node, distance) in (0..nodes).flat_map(|node| [(node, 1), (node, 2)]) {
        let other = (node
            + if below(4) == 0 {
                distance
            } else {
                1 + below(nodes - 1)
            })
            % nodes;
        operands[node.max(other)].push(results[node.min(other)]);
        is_read[node.min(other)] = true;
    }
    for (operands, &result) in operands.into_iter().zip(&results) {
        flow.step(
            if operands.is_empty() {
                vec![input]
            } else {
                operands
            },
            [result],
        );
    }
    let output = flow.data(bytes);
    flow.step(
        results
            .iter()
            .zip(is_read)
            .filter(|(_, is_read)| !is_read)
            .map(|(&result, _)| result),
        [output],
    );
    output
}

fn main() -> Result<(), Error> {
    println!("nodes  least saving  mean saving  greatest saving");
    for nodes in [32, 64, 128] {
        let mut savings = Vec::new();
        for seed in 0..NETWORKS {
            let mut state = seed;
            let mut below = |bound: usize| {
                state = state
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1_442_695_040_888_963_407);
                (state >> 33) as usize % bound
            };
            let mut flow = Dataflow::new();
            let mut data = flow.external();
            for bytes in [1 << 20, 1 << 19, 1 << 18] {
                data = stage(&mut flow, data, nodes, bytes, &mut below);
            }
            let peak = |strategy| {
                flow.peak_bytes(&flow.order(strategy)?)
                    .map(|bytes| bytes as f64)
            };
            savings
                .push(100.0 * (1.0 - peak(Strategy::MemoryAware)? / peak(Strategy::Topological)?));
        }
        savings.sort_by(f64::total_cmp);
        let (least, mean, greatest) = (
            savings[0],
            savings.iter().sum::<f64>() / NETWORKS as f64,
            savings[savings.len() - 1],
        );
        println!(
            "{:5}  {least:11.0}%  {mean:10.0}%  {greatest:14.0}%",
            3 * (nodes + 1)
        );
    }
    Ok(())
}
