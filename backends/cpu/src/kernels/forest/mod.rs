//! Ensembles of decision trees, without a branch that depends on data.
//!
//! Rows go through the trees in blocks, whose features have first become [keys].
//!
//! - A small tree is *swept*: vector instructions test each of its branches for all rows. A row
//!   that is outside a branch's range cannot end in the leaves within it, and its leaf is the first
//!   that is never ruled out.
//! - A large tree is *walked*, by several rows at once so that their loads overlap. With only a
//!   few rows, several trees are walked at once instead.
//!
//! Weights are combined in the order of the trees, so threads do not change the result.

mod keys;
mod pack;

use std::ops::Range;

pub use keys::Feature;
use keys::{Key, KeyRange};
pub use pack::pack;
use tindra_backend::Result;
use tindra_ir::op::Aggregate;

use super::{Call, Kernel, Operands, Rows, Scratch};
use crate::simd::{Vector, dispatch};

/// The rows in a block.
const BLOCK: usize = 64;
/// The walks that are under way at once.
const WALKS: usize = 8;
/// With fewer rows in a block, walking is faster than a sweep of all its lanes.
const FEWEST_SWEPT_ROWS: usize = 16;
/// A step of a walk costs as much as so many elements of a simple pass.
const ELEMENTS_PER_STEP: usize = 4;

/// `(x [rows, features], output [rows, targets])`, both row-major.
pub struct PackedForest<F: Feature> {
    /// The features that are tested, in the order of their keys.
    features: Vec<usize>,
    /// The two children of each branch, and then the roots.
    slots: Vec<Slot<F::Key>>,
    trees: Vec<Tree<F::Key>>,
    /// Runs of trees that are short enough for a piece of work, with their steps for one row.
    groups: Vec<(Range<usize>, usize)>,
    leaves: Leaves<F>,
    aggregate: Aggregate,
}

/// A node of a walk. A leaf has all keys in its range, leads to itself, and has its number in
/// place of the range's shift.
#[derive(Clone, Copy)]
struct Slot<K> {
    range: KeyRange<K>,
    /// Where its feature's keys start in a block.
    offset: u32,
    /// The slot for a key within the range. That for any other follows it.
    next: u32,
}

struct Tree<K> {
    root: u32,
    depth: usize,
    sweep: Option<Sweep<K>>,
}

struct Sweep<K> {
    branches: Vec<SweptBranch<K>>,
    /// The leaf that each bit stands for.
    leaves: Vec<u32>,
}

struct SweptBranch<K> {
    range: KeyRange<K>,
    offset: u32,
    /// The bits of the leaves that only keys within the range reach.
    inner_leaves: K,
}

/// Each leaf's targets and weights.
enum Leaves<F> {
    Single(Vec<(u32, F)>),
    Several {
        weights: Vec<(u32, F)>,
        starts: Vec<usize>,
    },
}

/// Some rows, on their way through the trees.
#[derive(Clone, Copy)]
struct Block<F: Feature> {
    /// `[features, BLOCK]`. The keys beyond its rows are set only if it has enough to be swept.
    keys: *mut F::Key,
    rows: usize,
    scores: Rows<F>,
}

impl<F: Feature> PackedForest<F> {
    /// A leaf reads the first feature's keys, even if no branch has one.
    fn keys_in_block(&self) -> usize {
        self.features.len().max(1) * BLOCK
    }
}

impl<F: Feature> Kernel for PackedForest<F> {
    fn scratch(&self, operands: Operands<'_>, _: usize) -> Scratch {
        let blocks = operands.get(0).shape[0].div_ceil(BLOCK);
        Scratch {
            shared: blocks.saturating_mul(self.keys_in_block() * size_of::<F::Key>()),
            per_lane: 0,
        }
    }

    fn weight_bytes(&self) -> usize {
        let swept = |sweep: &Sweep<F::Key>| {
            size_of_val(&sweep.branches[..]) + size_of_val(&sweep.leaves[..])
        };
        let sweeps: usize = self
            .trees
            .iter()
            .flat_map(|tree| &tree.sweep)
            .map(swept)
            .sum();
        let leaves = match &self.leaves {
            Leaves::Single(weights) => size_of_val(&weights[..]),
            Leaves::Several { weights, starts } => {
                size_of_val(&weights[..]) + size_of_val(&starts[..])
            }
        };
        size_of_val(&self.slots[..]) + size_of_val(&self.trees[..]) + sweeps + leaves
    }

    /// # Safety
    /// The output has the input's rows, and the forest's targets. The input may be of any width.
    unsafe fn run(&self, call: &Call<'_>) -> Result<()> {
        let [rows, width] = call.operand(0).sizes();
        let [_, targets] = call.operand(1).sizes();
        if let Some(&last) = self.features.last().filter(|&&last| last >= width) {
            let problem = format!(
                "the trees read {} features, but there are {width}",
                last + 1
            );
            return Err(tindra_backend::Error::invalid(problem));
        }
        let input = Rows {
            start: call.operand(0).start::<F>(),
            stride: width,
        };
        let scores = Rows {
            start: call.operand(1).start::<F>(),
            stride: targets,
        };
        let blocks = rows.div_ceil(BLOCK);
        let block = |index: usize| Block {
            keys: call
                .shared_scratch::<F::Key>()
                .add(index * self.keys_in_block()),
            rows: BLOCK.min(rows - index * BLOCK),
            scores: scores.from(index * BLOCK, 0),
        };
        let scores_of = |block: Block<F>| {
            std::slice::from_raw_parts_mut(block.scores.start, block.rows * targets)
        };
        let block_rows = rows.min(BLOCK);

        // The least and the greatest pass over NaN, which so stands for no weight.
        let is_sum = self.aggregate == Aggregate::Sum;
        let start = F::nearest(if is_sum { 0.0 } else { f64::NAN });
        call.for_ranges(
            blocks,
            block_rows * (2 * self.features.len() + targets),
            |own, _| {
                for index in own {
                    let (block, input) = (block(index), input.from(index * BLOCK, 0));
                    self.write_keys(input, block);
                    scores_of(block).fill(start);
                }
            },
        )?;
        for (trees, steps) in &self.groups {
            let trees = &self.trees[trees.clone()];
            call.for_ranges(blocks, block_rows * steps * ELEMENTS_PER_STEP, |own, _| {
                for block in own.map(block) {
                    dispatch!(call.isa, score::<F>(self, trees, block));
                }
            })?;
            if trees.len() < self.trees.len() {
                call.run.parallel().checkpoint()?;
            }
        }
        if !is_sum {
            call.for_ranges(blocks, block_rows * targets, |own, _| {
                let scores = own.map(block).flat_map(scores_of);
                scores
                    .filter(|score| (**score).into().is_nan())
                    .for_each(|score| *score = F::default());
            })?;
        }
        Ok(())
    }
}

/// `V` only says which instructions the compiler may use.
#[inline(always)]
unsafe fn score<V: Vector, F: Feature>(
    forest: &PackedForest<F>,
    trees: &[Tree<F::Key>],
    block: Block<F>,
) {
    if block.rows < WALKS {
        for row in 0..block.rows {
            for trees in trees.chunks(WALKS) {
                let roots = std::array::from_fn(|lane| trees[lane.min(trees.len() - 1)].root);
                let leaves = forest.walk(roots, usize::MAX, |_| block.keys.add(row));
                for &leaf in &leaves[..trees.len()] {
                    forest.add_leaves(block.scores.from(row, 0), 1, |_| leaf);
                }
            }
        }
        return;
    }
    for tree in trees {
        if let Some(sweep) = tree
            .sweep
            .as_ref()
            .filter(|_| block.rows >= FEWEST_SWEPT_ROWS)
        {
            let ruled_out = sweep.rule_out(block.keys);
            let leaf = |row: usize| {
                *sweep
                    .leaves
                    .get_unchecked(ruled_out.get_unchecked(row).first_clear_bit())
            };
            forest.add_leaves(block.scores, block.rows, |row| leaf(row) as usize);
            continue;
        }
        for first in (0..block.rows).step_by(WALKS) {
            // The last walks overlap those before them.
            let start = first.min(block.rows - WALKS);
            let leaves = forest.walk([tree.root; WALKS], tree.depth, |lane| {
                block.keys.add(start + lane)
            });
            let new = &leaves[first - start..];
            forest.add_leaves(block.scores.from(first, 0), new.len(), |row| new[row]);
        }
    }
}

impl<K: Key> Sweep<K> {
    /// For each row, the bits of the leaves that it cannot reach. The last leaf's is never set.
    #[inline(always)]
    unsafe fn rule_out(&self, keys: *const K) -> [K; BLOCK] {
        let mut ruled_out = [K::default(); BLOCK];
        for branch in &self.branches {
            let keys = &*keys.add(branch.offset as usize).cast::<[K; BLOCK]>();
            for row in 0..BLOCK {
                let is_outside = K::from(-i32::from(branch.range.lacks(keys[row])));
                ruled_out[row] = ruled_out[row] | (is_outside & branch.inner_leaves);
            }
        }
        ruled_out
    }
}

impl<F: Feature> PackedForest<F> {
    unsafe fn write_keys(&self, input: Rows<F>, block: Block<F>) {
        if self.features.is_empty() || (FEWEST_SWEPT_ROWS..BLOCK).contains(&block.rows) {
            block.keys.write_bytes(0, self.keys_in_block());
        }
        for row in 0..block.rows {
            for (column, &feature) in self.features.iter().enumerate() {
                *block.keys.add(column * BLOCK + row) = (*input.at(row, feature)).key();
            }
        }
    }

    /// The leaves that these slots lead to within so many steps. `keys` gives the first key of a
    /// lane's row.
    #[inline(always)]
    unsafe fn walk(
        &self,
        mut positions: [u32; WALKS],
        steps: usize,
        keys: impl Fn(usize) -> *mut F::Key,
    ) -> [usize; WALKS] {
        for _ in 0..steps {
            let mut moved = 0;
            for lane in 0..WALKS {
                let slot = self.slots.get_unchecked(positions[lane] as usize);
                let key = *keys(lane).add(slot.offset as usize);
                let next = slot.next + u32::from(slot.range.lacks(key));
                moved |= next ^ positions[lane];
                positions[lane] = next;
            }
            if moved == 0 {
                break;
            }
        }
        positions.map(|position| {
            self.slots
                .get_unchecked(position as usize)
                .range
                .shift
                .index()
        })
    }

    /// Combines the scores of so many rows with the weights of the leaf that each has reached.
    #[inline(always)]
    unsafe fn add_leaves(&self, scores: Rows<F>, rows: usize, leaf: impl Fn(usize) -> usize) {
        match &self.leaves {
            Leaves::Single(weights) => {
                for row in 0..rows {
                    let (target, weight) = *weights.get_unchecked(leaf(row));
                    let score = scores.at(row, target as usize);
                    *score = *score + weight;
                }
            }
            Leaves::Several { weights, starts } => {
                for row in 0..rows {
                    let leaf = leaf(row);
                    for &(target, weight) in &weights[starts[leaf]..starts[leaf + 1]] {
                        let score = scores.at(row, target as usize);
                        *score = match self.aggregate {
                            Aggregate::Min => (*score).least(weight),
                            Aggregate::Max => (*score).greatest(weight),
                            _ => *score + weight,
                        };
                    }
                }
            }
        }
    }
}
