//! Prints how much memory the memory-aware order saves on randomly wired networks.
//!
//! Each network has three stages of halving tensor size. A stage is a Watts-Strogatz graph (a ring
//! in which each node joins its four nearest, with three edges in four rewired at random), directed
//! from low index to high.
//!
//! `cargo run --release -p tindra-scheduler --example wired`

use tindra_scheduler::{DataId, Dataflow, Error, Strategy};

const NETWORKS: u64 = 20;

/// Adds one stage, and returns its output. `below` draws a random number below a bound.
fn stage(
    flow: &mut Dataflow,
    input: DataId,
    nodes: usize,
    bytes: usize,
    below: &mut impl FnMut(usize) -> usize,
) -> DataId {
    let results: Vec<DataId> = (0..nodes).map(|_| flow.data(bytes)).collect();
    let mut operands = vec![Vec::new(); nodes];
    let mut is_read = vec![false; nodes];
    for (node, distance) in (0..nodes).flat_map(|node| [(node, 1), (node, 2)]) {
        let is_rewired = below(4) != 0;
        let distance = if is_rewired {
            1 + below(nodes - 1)
        } else {
            distance
        };
        let other = (node + distance) % nodes;
        operands[node.max(other)].push(results[node.min(other)]);
        is_read[node.min(other)] = true;
    }

    // Sources read the stage's input, and the sinks are joined into its output.
    for (mut operands, &result) in operands.into_iter().zip(&results) {
        if operands.is_empty() {
            operands.push(input);
        }
        flow.step(operands, [result]);
    }
    let output = flow.data(bytes);
    let sinks = (0..nodes).filter(|&node| !is_read[node]);
    flow.step(sinks.map(|node| results[node]), [output]);
    output
}

fn main() -> Result<(), Error> {
    println!("nodes  least saving  mean saving  greatest saving");
    for nodes in [32, 64, 128] {
        let mut savings = Vec::new();
        for seed in 0..NETWORKS {
            // A linear congruential generator, with Knuth's constants.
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
            let aware = flow.peak_bytes(&flow.order(Strategy::MemoryAware)?)?;
            let plain = flow.peak_bytes(&flow.order(Strategy::Topological)?)?;
            savings.push(100.0 * (1.0 - aware as f64 / plain as f64));
        }
        savings.sort_by(f64::total_cmp);
        let least = savings[0];
        let mean = savings.iter().sum::<f64>() / NETWORKS as f64;
        let greatest = savings[savings.len() - 1];
        println!(
            "{:5}  {least:11.0}%  {mean:10.0}%  {greatest:14.0}%",
            3 * (nodes + 1)
        );
    }
    Ok(())
}
