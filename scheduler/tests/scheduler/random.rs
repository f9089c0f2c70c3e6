//! Seeded random computations.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tindra_scheduler::{DataId, Dataflow};

pub fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// One step: its operands (counted back from the latest data), its result's size, and what is
/// special about it.
pub type Recipe = (Vec<usize>, usize, u8);

pub fn recipes(steps: std::ops::RangeInclusive<usize>) -> impl Strategy<Value = Vec<Recipe>> {
    prop::collection::vec(
        (prop::collection::vec(0..8usize, 0..4), 0..5usize, 0..16u8),
        steps,
    )
}

/// A computation that uses every feature, with one step for each recipe.
pub fn dataflow(recipes: &[Recipe]) -> Dataflow {
    let mut flow = Dataflow::new();
    let mut readable = vec![flow.external()];
    let mut open_whole: Option<DataId> = None;
    for (operands, size, special) in recipes {
        let reads: Vec<DataId> = operands
            .iter()
            .map(|back| readable[readable.len() - 1 - back % readable.len()])
            .collect();
        let bytes = [64, 64, 100, 640, 1000][*size];
        let (result, completed) = match (special, reads.first()) {
            (0, _) => {
                flow.step(reads, []);
                continue;
            }
            (1, Some(&base)) => (flow.view(base), None),
            (2, Some(&base)) => (flow.slice(base), None),
            (3 | 4, _) => match open_whole.take() {
                Some(whole) => (flow.part(whole), Some(whole)),
                None => {
                    let whole = *open_whole.insert(flow.data(bytes));
                    (flow.part(whole), None)
                }
            },
            (5, _) => (flow.external(), None),
            _ => (flow.data(bytes), None),
        };
        let earlier = flow.steps().nth(size * 2);
        let step = flow.step(reads.clone(), [result]);
        match (special, earlier) {
            (6, _) => drop(flow.scratch(step, 300)),
            (7, _) => flow.keep(result),
            (8, Some(earlier)) => flow.sequence(earlier, step),
            (9, _) => readable.push(flow.view(result)),
            _ => {}
        }
        if special % 3 != 2 {
            reads
                .iter()
                .for_each(|&target| flow.allow_in_place(result, target));
        }
        readable.push(result);
        readable.extend(completed);
    }
    flow
}
